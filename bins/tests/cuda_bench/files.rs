//! `--output`, the baseline, and files where the kernel allows less than it might.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use crate::run::{TestFile, command, finish, program, run, verified};

on_simulator_and_gpu![the_output_equals_the_file, the_baseline_copies_the_same_bytes];

fn the_output_equals_the_file(gpu: &str) {
    let output = TestFile::zeros(0);
    let runs = [
        (1, ""),
        (4097, ""),
        (3_000_001, "--threads=7 --pages=3 --double-buffer=yes --inflight=2"),
        (150_000_123, "--threads=300 --io-size=64K"),
        (80_000_000, "--threads=8 --io-size=9M --engine=io_uring"),
    ];
    for (length, flags) in runs {
        let file = TestFile::random(length);
        run(&format!("{gpu} --ctrl={file} --output={output} {flags}")).succeeded();
        assert!(output.bytes() == file.bytes(), "{length} bytes");
    }
}

fn the_baseline_copies_the_same_bytes(gpu: &str) {
    let (file, output) = (TestFile::random(40_000_001), TestFile::zeros(0));
    let report = verified(&format!("{gpu} -b {file} -o {output} --offset=3 --threads=5000"));
    assert!(output.bytes() == file.bytes()[1536..]);
    assert_eq!((&report["initiator"], &report["engine"]), (&"cpu".into(), &"mmap".into()));
    let stderr = run(&format!("{gpu} --block-device={file} --stats=true")).succeeded().stderr;
    assert!(
        stderr.contains("Assumed block size    : 512 B") && !stderr.contains("number of blocks")
    );
}

#[test]
fn a_failed_run_leaves_the_old_output() {
    let directory = tempfile::tempdir().unwrap();
    let output = directory.path().join("output");
    fs::write(&output, "old").unwrap();
    run(&format!("--gpu=cpu --ctrl=emu:error-lba=8000 -o {}", output.display()))
        .failed(1, "read error");
    assert_eq!(fs::read_to_string(&output).unwrap(), "old");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    run("--gpu=cpu -o /dev/full").failed(1, "cannot write /dev/full: No space left");
}

/// Makes `io_uring_setup` fail, as Docker's default profile does.
fn without_io_uring(command: &mut Command) -> &mut Command {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(
            libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
            1,
            libc::SYS_io_uring_setup as u32,
        ),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the program outlives the call, which copies it.
        let failed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
                || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(install) }
}

#[test]
fn plain_reads_serve_where_io_uring_is_refused() {
    let file = TestFile::random(8 << 20);
    let flags =
        format!("--gpu=cpu --ctrl={file} --threads=128 --random --chunks=2 --verify --json");
    file.evict();
    assert_eq!(finish(&mut command(&flags)).report()["engine"], "io_uring");
    file.evict();
    let report = finish(without_io_uring(&mut command(&flags))).report();
    assert!(report["engine"].as_str().unwrap().contains("pread"), "{report}");
    finish(without_io_uring(command(&flags).arg("--engine=io_uring")))
        .failed(1, "io_uring is refused");
}

#[test]
fn a_user_who_may_only_read_still_gets_the_right_engine() {
    // SAFETY: it has no preconditions.
    if unsafe { libc::geteuid() } != 0 {
        // Only root can become someone else; anyone else can use a file of root's.
        verified("--gpu=cpu --ctrl=/bin/sh --chunks=all");
        return;
    }
    let (file, directory) = (TestFile::random(32 << 20), tempfile::tempdir_in("/var/tmp").unwrap());
    let copy = directory.path().join("nvm-cuda-bench");
    // Another process makes the copy: a child of ours could inherit it while it is open for writing.
    assert!(Command::new("cp").args([&program(), &copy]).status().unwrap().success());
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    file.file().set_permissions(Permissions::from_mode(0o444)).unwrap();
    let engine = || {
        let flags = format!("--gpu=cpu --ctrl={file} --threads=64 --random --verify --json");
        let report =
            finish(Command::new(&copy).args(flags.split(' ')).uid(65534).gid(65534)).report();
        report["engine"].as_str().unwrap().to_owned()
    };
    assert_eq!(engine(), "mmap+pread");
    // Whether a miss looks like a hit depends on timing, so one run shows little.
    for _ in 0..10 {
        file.evict();
        let cold = engine();
        assert!(cold.contains("io_uring") && !cold.contains("mmap"), "{cold}");
    }
}
