//! Running a tool, and files to run it on. A test program names its usual tool in `TOOL`.

// Each test program uses a part of this.
#![allow(dead_code, unused_macros)]

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::Value;
use tempfile::NamedTempFile;

/// Makes two tests of each function that takes a `--gpu` flag: one on the CPU simulator, one on GPU 0.
macro_rules! on_simulator_and_gpu {
    ($($name:ident),* $(,)?) => {
        mod simulator {
            $(#[test]
            fn $name() {
                super::$name("--gpu=cpu");
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
            fn $name() {
                super::$name("--gpu=0");
            })*
        }
    };
}

/// A tool that cargo built, or a copy that was carried to another machine.
pub fn tool(name: &str) -> PathBuf {
    let built = || Path::new(env!("CARGO_BIN_EXE_nvm-ctl")).with_file_name(name);
    env::var_os("NVM_TEST_BIN").map_or_else(built, |directory| Path::new(&directory).join(name))
}

pub fn program() -> PathBuf {
    tool(crate::TOOL)
}

pub fn command_of(name: &str, arguments: &str) -> Command {
    let mut command = Command::new(tool(name));
    command.args(arguments.split_whitespace());
    command
}

pub fn command(arguments: &str) -> Command {
    command_of(crate::TOOL, arguments)
}

/// The tool gets the default actions of Ctrl-C and hang-up, which a background job or `nohup` lacks.
pub fn start(command: &mut Command) -> Child {
    let restore_signals = || {
        for number in [libc::SIGINT, libc::SIGHUP] {
            // SAFETY: it installs no handler.
            unsafe { libc::signal(number, libc::SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: `signal` is async-signal-safe, so it may be called after a fork.
    unsafe { command.pre_exec(restore_signals) };
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Starts nvm-cuda-bench, and returns a moment after the last line before its launch.
pub fn start_kernel(arguments: &str) -> Child {
    let mut child = start(&mut command(arguments));
    let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("Queues")), "{arguments}");
    thread::sleep(Duration::from_millis(300));
    child
}

pub fn signal(child: &Child, number: i32) {
    // SAFETY: it signals our own child, which has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, number) }, 0);
}

pub struct Ended {
    pub what: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Waits for a run, calling `sample` now and then. One that hangs fails the test.
pub fn watch(mut child: Child, what: String, mut sample: impl FnMut(u32)) -> Ended {
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() {
        if start.elapsed() > Duration::from_secs(180) {
            child.kill().unwrap();
            panic!("{what} hangs");
        }
        sample(child.id());
        thread::sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ended {
        what,
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// A field of `/proc/PID/status`. A process that has just ended has none.
pub fn status(process: u32, key: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1));
    value.map_or(0, |value| value.parse().unwrap())
}

pub fn finish(command: &mut Command) -> Ended {
    watch(start(command), format!("{command:?}"), |_| {})
}

pub fn run(arguments: &str) -> Ended {
    finish(&mut command(arguments))
}

/// A shell command in `directory`, with the tools on its path.
pub fn shell(directory: &Path, script: &str) -> Command {
    let (mut command, path) = (Command::new("bash"), env::var("PATH").unwrap());
    let path = format!("{}:{path}", program().parent().unwrap().display());
    command.args(["-c", script]).current_dir(directory).env("PATH", path);
    command
}

/// The report of a run with `--verify`, which must pass.
#[track_caller]
pub fn verified(arguments: &str) -> Value {
    let report = run(&format!("{arguments} --verify --json")).report();
    assert_eq!((&report["verified"], &report["errors"]), (&true.into(), &0.into()), "{arguments}");
    report
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.what, self.stderr);
        self
    }

    #[track_caller]
    pub fn report(self) -> Value {
        serde_json::from_str(&self.succeeded().stdout).unwrap()
    }

    /// It must have failed with this status and one message, and printed no rate.
    #[track_caller]
    pub fn failed(self, code: i32, message: &str) -> Self {
        let Self { what, stdout, stderr, .. } = &self;
        assert_eq!(self.code, Some(code), "{what}\n{stderr}");
        assert!(stderr.contains(message), "{what}\nshould say: {message}\n{stderr}");
        assert_eq!(
            stderr.lines().filter(|line| line.starts_with("error:")).count(),
            1,
            "{what}\n{stderr}"
        );
        for rate in ["MiB/s", "per second", "\"iops\"", "disk_bw"] {
            assert!(!stdout.contains(rate) && !stderr.contains(rate), "{what}\n{stdout}{stderr}");
        }
        self
    }
}

/// A file on a disk: `/tmp` may be in memory, where nothing is ever uncached.
pub struct TestFile(NamedTempFile);

impl TestFile {
    pub fn zeros(length: u64) -> Self {
        let file = NamedTempFile::new_in("/var/tmp").unwrap();
        file.as_file().set_len(length).unwrap();
        Self(file)
    }

    pub fn random(length: usize) -> Self {
        let (file, mut bytes) = (Self::zeros(0), vec![0; length]);
        fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
        fs::write(&file.0, bytes).unwrap();
        file
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    pub fn bytes(&self) -> Vec<u8> {
        fs::read(&self.0).unwrap()
    }

    pub fn evict(&self) {
        self.file().sync_all().unwrap();
        posix_fadvise(self.file(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    }
}

impl std::fmt::Display for TestFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.path().display().fmt(f)
    }
}
