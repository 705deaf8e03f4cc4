//! `read`, `write`, `fill` and `verify`.

use std::os::unix::fs::FileExt;

use nvm_gpu::internals::pattern;
use serde_json::Value;

use crate::run::{TestFile, command, run, start, status, watch};

#[test]
fn a_write_keeps_the_rest_of_its_first_and_last_blocks() {
    let (drive, copy) = (TestFile::random(9_000_001), TestFile::zeros(0));
    let mut expected = drive.bytes();
    // Within a block, across blocks, across the tool's pieces of 8 MiB, and to the file's odd end.
    for (offset, length) in
        [(0, 1), (700, 9), (511, 2), (1024, 513), (77, 8_400_000), (8_999_000, 1001)]
    {
        let (input, place) =
            (TestFile::random(length), format!("-c {drive} --offset={offset} --json"));
        let written = run(&format!("write {place} -i {input} --force")).report();
        assert_eq!((&written["offset"], &written["bytes"]), (&offset.into(), &length.into()));
        expected[offset..][..length].copy_from_slice(&input.bytes());
        assert!(drive.bytes() == expected, "{length} bytes at {offset}");

        assert_eq!(run(&format!("verify {place} -i {input}")).report()["verified"], true);
        run(&format!("read {place} --length={length} -o {copy}")).succeeded();
        assert!(copy.bytes() == input.bytes(), "{length} bytes at {offset}");
    }
    run(&format!("read -c {drive} -o {copy}")).succeeded();
    assert!(copy.bytes() == expected);
}

#[test]
fn fill_writes_the_pattern_and_verify_names_the_first_wrong_place() {
    let drive = TestFile::zeros(1_000_003);
    run(&format!("fill -c {drive} --offset=1K")).succeeded();
    let bytes = drive.bytes();
    assert_eq!((bytes.len(), &bytes[..1024]), (1_000_003, &[0; 1024][..]));
    assert_eq!(pattern::generation_of(&bytes[1024..], 1024), Some(0));
    let verify = format!("verify -c {drive} --offset=1K");
    run(&verify).succeeded();

    let copy = TestFile::zeros(0);
    copy.file().write_all_at(&bytes[1024..], 0).unwrap();
    drive.file().write_all_at(&[!bytes[600_010]], 600_010).unwrap();
    run(&verify).failed(1, "block 1171, from its byte 456, is not the test pattern");
    run(&format!("{verify} -i {copy}"))
        .failed(1, &format!("block 1171 differs from {copy} at byte 598986"));
}

#[test]
fn a_drives_faults_are_errors_and_leave_the_old_output() {
    let old = TestFile::random(100);
    let (before, read) = (old.bytes(), format!("read --length=4M -o {old}"));
    for (job, fault, message) in [
        (
            &*read,
            "error-lba=3000",
            "unrecovered read error (NVMe status 0x281), in blocks 2944 to 3071",
        ),
        (&read, "drop=2", "read at block 128 of emu: no completion within 2s"),
        ("verify --length=4M", "lose=2", "block 128, from its byte 0, is not the test pattern"),
        (
            "fill --length=20M",
            "error-lba=20000",
            "stopped after 8388608 of 20971520 bytes: write at",
        ),
        // The second command is the flush.
        ("fill --length=4K", "fatal=2", "flush of emu"),
    ] {
        let ended = run(&format!("{job} -c emu:{fault} --timeout=2s --json")).failed(1, message);
        let object: Value = serde_json::from_str(&ended.stdout).unwrap();
        assert!(object["error"]["message"].as_str().unwrap().contains(message));
    }
    assert!(old.bytes() == before);
}

#[test]
fn bad_requests_are_named_before_anything_is_written() {
    let (drive, input) = (TestFile::zeros(4096), TestFile::random(4000));
    for (job, code, message) in [
        (
            &*format!("write -i {input} --offset=97"),
            1,
            "4000 bytes from byte 97 reach past the end",
        ),
        ("write -i /no/such/file", 1, "cannot open /no/such/file"),
        ("write -i /dev/zero", 1, "a character device"),
        ("fill --offset=4K", 1, "reach past the end"),
        ("fill --offset=0xfffffffffffffe00 --length=1K", 1, "reach past the end"),
        ("fill --offset=8", 1, "byte 8 is inside one of 512 bytes"),
        ("fill --length=1000", 1, "byte 1000 is inside one of 512 bytes"),
        ("fill --ns=2", 1, "no active namespace 2"),
        ("read -o /no/such/file", 1, "cannot write /no/such/file"),
        ("read -o /dev/full", 1, "No space left on device"),
        ("read", 2, "--output"),
        ("fill --length=0", 2, "at least 1"),
        ("fill -c emu", 1, "of the kind file, and emu#0 of the kind emu"),
    ] {
        run(&format!("{job} -c {drive}")).failed(code, message);
    }
    assert!(drive.bytes() == [0; 4096]);
}

#[test]
fn memory_does_not_grow_with_the_length() {
    let input = TestFile::zeros(512 << 20);
    for job in [
        format!("read -c {input} -o /dev/null"),
        format!("verify -c {input} -i {input}"),
        "fill -c emu:size=512M,block=64K".into(),
    ] {
        let mut most = 0;
        let sample = |process| most = most.max(status(process, "RssAnon") >> 10);
        watch(start(&mut command(&job)), job.clone(), sample).succeeded();
        assert!((1..64).contains(&most), "{job}: {most} MiB");
    }
}
