//! What `write` and `fill` refuse to overwrite.

use std::{os::unix::fs::FileExt, process::Command};

use crate::run::{TestFile, command_of, finish, run};

/// A drive of 16 MiB, after a shell command on it as `$0`.
fn prepared(script: &str) -> TestFile {
    let (drive, script) = (TestFile::zeros(16 << 20), format!("PATH=$PATH:/sbin; {script}"));
    finish(Command::new("sh").args(["-c", &script, &drive.to_string()])).succeeded();
    drive
}

#[test]
fn a_file_system_a_partition_table_and_a_data_file_need_force() {
    let input = TestFile::random(5000);
    for drive in [
        prepared("mkfs.ext4 -q $0"),
        prepared("echo 'label: dos' | sfdisk -q $0"),
        prepared("echo 'label: gpt' | sfdisk -q $0"),
        // Only the backup table is left.
        prepared(
            "echo 'label: gpt' | sfdisk -q $0 && dd if=/dev/zero of=$0 bs=1M count=1 conv=notrunc",
        ),
        TestFile::random(16 << 20),
    ] {
        let before = drive.bytes();
        let jobs = [format!("write --input={input}"), "fill --length=4K".into()];
        let jobs = jobs.map(|job| format!("{job} --ctrl={drive} --offset=12M"));
        for job in &jobs {
            run(job).failed(1, "is neither zeros nor the test pattern\nhelp: pass --force");
        }
        assert!(drive.bytes() == before);
        run(&format!("{} --force", jobs[0])).succeeded();
        assert!(drive.bytes()[12 << 20..][..5000] == input.bytes());
    }
}

#[test]
fn one_byte_anywhere_in_a_sparse_file_needs_force() {
    for (length, place) in [(256 << 20, 103_000 << 10), (1 << 40, 777_777_777_777)] {
        let drive = TestFile::zeros(length);
        drive.file().write_all_at(b"x", place).unwrap();
        let refusal = format!("holds data: block {} ", place / 512);
        for (tool, flags) in [
            ("nvm-ctl", format!("fill --offset={} --length=96M", (place - (64 << 20)) & !511)),
            ("nvm-cuda-bench", "--gpu=cpu --random --rw=write".into()),
            ("nvm-latency-bench", "--random --write -i1".into()),
        ] {
            finish(&mut command_of(tool, &format!("{flags} --ctrl={drive}"))).failed(1, &refusal);
        }
        let stderr = run(&format!("fill -c {drive} --length=20M")).succeeded().stderr;
        assert!(!stderr.contains("warning"), "{stderr}");
    }
}

#[test]
fn data_amid_the_pattern_needs_force() {
    let drive = TestFile::zeros(64 << 20);
    run(&format!("fill -c {drive}")).succeeded();
    for block in [60_130, 60_300, 60_470] {
        drive.file().write_all_at(b"data", block * 512 + 100).unwrap();
        run(&format!("fill -c {drive}")).failed(1, &format!("holds data: block {block} "));
        run(&format!("fill -c {drive} --offset={} --length=512 --force", block * 512)).succeeded();
    }
}

#[test]
fn zeros_and_the_pattern_need_no_force() {
    let (drive, input) = (TestFile::zeros(3_000_001), TestFile::random(5000));
    let write = format!("write -i {input} --offset=1500000");
    for job in ["fill --length=1M", "fill", "fill", &write] {
        run(&format!("{job} -c {drive}")).succeeded();
    }
    run(&format!("fill -c {drive}")).failed(1, "holds data: block 2929 ");
}

#[test]
fn a_file_is_never_copied_onto_itself() {
    let drive = TestFile::random(8192);
    let before = drive.bytes();
    run(&format!("write -c {drive} -i {drive} --force")).failed(1, "is the input");
    run(&format!("read -c {drive} -o {drive} --length=1")).failed(1, "is the input");
    assert!(drive.bytes() == before);
}
