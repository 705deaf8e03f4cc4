//! A process of a test's own, for limits and mounts that must touch nothing else.

use std::{
    any::type_name_of_val,
    env,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

const INSIDE: &str = "NVM_TEST_INSIDE";

/// The test in which `closure` was written.
pub fn test_of<T>(closure: &T) -> &'static str {
    type_name_of_val(closure).split_once("::").unwrap().1.trim_end_matches("::{{closure}}")
}

/// Runs `test` alone in a new process, in which `argument` gives `value`.
pub fn rerun(wrapper: &[&str], test: &str, value: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", test, "--include-ignored", "--nocapture"]).env(INSIDE, value);
    command
}

/// Is there only in a process that `rerun` has started.
pub fn argument() -> Option<String> {
    env::var(INSIDE).ok()
}

/// What a test's process needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    /// A user namespace will do for a user who is not root.
    Tmpfs,
    LoopDevices,
}

fn succeeds(line: &[&str]) -> bool {
    Command::new(line[0]).args(&line[1..]).output().is_ok_and(|output| output.status.success())
}

/// Runs `body`, a closure written in the test, in a process and mount namespace of its own.
pub fn isolated(needs: Needs, body: impl FnOnce()) {
    if argument().is_some() {
        return body();
    }
    let (test, is_root) = (test_of(&body), run("id -u", &[]) == "0");
    let wrapper: &[&str] = match needs {
        Needs::Nothing => &[],
        Needs::Tmpfs if !is_root => &["unshare", "--mount", "--map-root-user"],
        _ => &["unshare", "--mount"],
    };
    let output = rerun(wrapper, test, "").output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{}\n{text}", output.status);
}

/// What a process has left behind.
pub struct Ended {
    pub content: Vec<u8>,
    pub errors: String,
}

/// Runs `program` in a new process, on the path of a file with this `content`. It must call `exit`.
pub fn exiting(content: &[u8], program: impl FnOnce(&str)) -> Ended {
    if let Some(path) = argument() {
        program(&path);
        panic!("the program did not exit");
    }
    let (file, test) = (crate::rig::file_with(content), std::thread::current());
    let output = rerun(&[], test.name().unwrap(), file.path().to_str().unwrap()).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{}\n{errors}", output.status);
    Ended { content: fs::read(&file).unwrap(), errors }
}

#[test]
#[ignore = "tells scripts/test.sh what can run here"]
fn has_mounts() {
    isolated(Needs::Tmpfs, || drop(Mount::tmpfs(4096)));
}

#[test]
#[ignore = "tells scripts/test.sh what can run here"]
fn has_loop_devices() {
    isolated(Needs::LoopDevices, || drop(Mount::ext4()));
}

#[track_caller]
pub fn run(line: &str, paths: &[&Path]) -> String {
    let words: Vec<_> = line.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).args(paths).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// A file system that is mounted until this is dropped.
pub struct Mount(TempDir);

impl Mount {
    pub fn tmpfs(bytes: u64) -> Self {
        let directory = TempDir::new().unwrap();
        run(&format!("mount -t tmpfs -o size={bytes},huge=never none"), &[directory.path()]);
        Self(directory)
    }

    /// A new ext4 of 16 MiB, on a loop device.
    pub fn ext4() -> Self {
        let directory = TempDir::new().unwrap();
        let image = directory.path().join("image");
        File::create(&image).unwrap().set_len(16 << 20).unwrap();
        run("mkfs.ext4 -q -b 4096", &[&image]);
        run("mount -o loop,errors=remount-ro", &[&image, directory.path()]);
        Self(directory)
    }

    /// A new ext4 with no journal, in the file `image`.
    pub fn ext4_in(image: &Path) -> Self {
        let directory = TempDir::new().unwrap();
        run("mkfs.ext4 -q -b 4096 -O ^has_journal", &[image]);
        run("mount -o loop,errors=continue", &[image, directory.path()]);
        Self(directory)
    }

    /// A new ext4 on a device whose sectors have 4 KiB.
    pub fn ext4_on_4kn() -> Self {
        let directory = TempDir::new().unwrap();
        let image = directory.path().join("image");
        File::create(&image).unwrap().set_len(16 << 20).unwrap();
        let device = LoopDevice::over(&image);
        run("losetup --sector-size 4096", &[&device.path]);
        run("mkfs.ext4 -q -b 4096", &[&device.path]);
        run("mount", &[&device.path, directory.path()]);
        Self(directory)
    }

    /// A read-only overlay of `lower`, which anyone may enter.
    pub fn overlay(lower: &Path) -> Self {
        let directory = TempDir::new().unwrap();
        run("chmod -R a+rX", &[lower]);
        // Without an upper layer, overlayfs wants two lower ones.
        let layers = format!("{}:{}", lower.display(), directory.path().display());
        run(&format!("mount -t overlay -o lowerdir={layers} none"), &[directory.path()]);
        Self(directory)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// A file that is one hole.
    pub fn sparse_file(&self, bytes: u64) -> PathBuf {
        let path = self.path().join("drive");
        File::create(&path).unwrap().set_len(bytes).unwrap();
        path
    }

    /// Takes all the space, with a file that the caller can remove.
    pub fn fill(&self) -> PathBuf {
        let path = self.path().join("ballast");
        let error = io::copy(&mut io::repeat(1), &mut File::create(&path).unwrap()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        path
    }

    /// Blocks every write until the result is dropped, or this process dies.
    pub fn freeze(&self) -> Frozen {
        let script = r#"trap '' INT TERM; fsfreeze -f "$0" && echo && read _; fsfreeze -u "$0""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).arg(self.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut frozen = Frozen(shell.spawn().unwrap());
        frozen.0.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        frozen
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        succeeds(&["umount", "--lazy", self.path().to_str().unwrap()]);
    }
}

pub struct Frozen(Child);

impl Drop for Frozen {
    /// Waiting closes the shell's input.
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

/// A block device over a file. The kernel removes it once nothing has it open.
pub struct LoopDevice {
    pub path: PathBuf,
    _open: File,
}

impl LoopDevice {
    pub fn over(image: &Path) -> Self {
        let path = PathBuf::from(run("losetup --find --show", &[image]));
        let _open = fs::File::open(&path).unwrap();
        run("losetup --detach", &[&path]);
        Self { path, _open }
    }
}
