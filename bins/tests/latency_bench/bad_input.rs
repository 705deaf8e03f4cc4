//! Each mistake gets one message that names it.

use crate::run::{TestFile, run};

#[test]
fn bad_usage_exits_with_2() {
    for (flags, message) in [
        ("--pattern=sequential", "unexpected argument"),
        ("--count=0", "at least 1"),
        ("--blocks=-1", "whole number"),
        ("--pages=0x10000000000000", "the count"),
        ("--pages=1 --offset=0xffffffffffffffff", "the offset"),
        ("--iterations=0", "at least 1"),
        ("--queue=cmds=1", "needs the queue's id"),
        ("-q no=1 -q id=1", "two queues have the id 1"),
        ("-q no=1,location=remote", "SmartIO"),
        ("--rate=10 --bw", "cannot be used with"),
        ("--duration=1s -i 3", "cannot be used with"),
        ("--random=uniform --shared", "may miss chunks"),
        ("--cpus=3-1", "list of CPUs"),
        ("--sweep=depth=65536", "depth=64K: it must be at most 65535"),
        ("--sweep=depth --stats", "cannot be used with"),
        ("-d emu -d stripe:list", "cannot be a member of another"),
        ("--engine=mmap", "only a file"),
    ] {
        run(flags).failed(2, message);
    }
}

#[test]
fn what_does_not_fit_the_drive_exits_with_1() {
    for (flags, message) in [
        ("-d emu:size=1M --blocks=2 --offset=2047", "reach past the end of emu"),
        ("-d emu:size=1M --offset=2048", "reach past the end of emu"),
        ("--bytes=1 --offset=100", "not at the start of a 512-byte block"),
        ("-d emu:mdts=8K -q no=1,prps=3", "more than the 8 KiB"),
        ("-d emu:block=4K -q no=1,size=512", "not a whole number of emu's 4096-byte blocks"),
        ("-q no=1 -q no=2 --blocks=1", "2 queues cannot share 1 blocks"),
        ("--ns=2", "no active namespace 2"),
        ("--cpus=1023", "CPU 1023 does not exist"),
        ("--bytes=1T --shared", "nvm-ctl streams"),
        ("--input=/no/such/file", "cannot open /no/such/file"),
        ("--stats=/no/such/file", "cannot write /no/such/file"),
        ("--report=/no/such/file", "cannot write /no/such/file"),
        ("-d /dev/null", "a character device"),
    ] {
        run(flags).failed(1, message);
    }
}

#[test]
fn no_output_may_be_an_input() {
    let file = TestFile::random(4096);
    let before = file.bytes();
    for flag in ["output", "stats", "csv", "hdr", "report"] {
        run(&format!("--ctrl={file} --{flag}={file}")).failed(1, "is the input");
        run(&format!("--input={file} --{flag}={file}")).failed(1, "is the input");
    }
    run(&format!("--ctrl={file} --input={file} --write --force")).failed(1, "is the input");
    assert!(file.bytes() == before);
}

#[test]
fn a_failed_run_has_an_error_object_and_leaves_old_files() {
    let old = TestFile::random(100);
    let before = old.bytes();
    let ended = run(&format!("-d emu:error-lba=83 --json --csv={old}")).failed(1, "... FAIL\n");
    let object: serde_json::Value = serde_json::from_str(&ended.stdout).unwrap();
    let message = "read at block 80 of emu failed: unrecovered read error (NVMe status 0x281), \
        in blocks 80 to 87";
    assert_eq!((&object["error"]["message"], &object["errors"]), (&message.into(), &1.into()));
    assert!(old.bytes() == before && !ended.stderr.contains("OK!"));
}
