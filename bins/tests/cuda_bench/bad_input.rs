//! Bad input gets one clear message, before any kernel starts.

use std::{os::unix::fs::symlink, process::Command};

use crate::run::{Ended, TestFile, command, finish, run};

on_simulator_and_gpu![what_does_not_fit_is_refused];

#[track_caller]
fn assert_refused(ended: Ended, code: i32, message: &str) {
    let Ended { what, stdout, stderr, .. } = ended.failed(code, message);
    assert!(stderr.starts_with("error: ") && stdout.is_empty(), "{what}\n{stdout}{stderr}");
}

#[test]
fn bad_usage_exits_with_2() {
    let cases = [
        ("--threads=0", "'--threads <COUNT>': it must be at least 1"),
        ("--threads=-1", "is not a whole number"),
        ("--threads=5G", "is too large"),
        ("--threads=2G", "over the limit"),
        ("--chunks=0", "at least 1"),
        ("--pages=0", "at least 1"),
        ("--pages=0x10000000000000", "a chunk's size (4503599627370496 x 4096) overflows 64 bits"),
        ("--io-size=2G", "over the limit of 1 GiB"),
        ("--threads=1G --chunks=1G", "threads x chunks x chunk size"),
        ("--pages=1 --io-size=512", "cannot be used with"),
        ("--duration=0", "longer than zero"),
        ("--duration=soon", "is not a time"),
        ("--stats=maybe", "true or false"),
        ("--depth=100000", "the depth of a GPU queue must be from 1 to 16383"),
        ("--queues=1025", "the number of GPU queues must be from 1 to 1024"),
        ("--inflight=65536", "is too large"),
        ("--ctrl=emu:colour=red", "emu: colour=red: no such key"),
        ("--ctrl=emu --ctrl=stripe:list", "cannot be a member of another"),
        ("--ctrl=emu --block-device=x", "cannot be used with"),
        ("--block-device=x --double-buffer=true", "no double buffering"),
        ("--random --output=x", "cannot be used with"),
        ("--rw=write --output=x", "needs --rw=read"),
        ("--engine=mmap", "only a file or block device has an engine"),
        ("--engine=magic", "the engines are"),
        ("--path=staged --sq=gpu", "the staged path keeps its queues in host memory"),
        ("--ordering=read --sq=host", "needs the submission queue in GPU memory"),
        ("--gpu=fast", "a GPU's index, or cpu"),
    ];
    for (flags, message) in cases {
        assert_refused(run(&format!("--gpu=cpu {flags}")), 2, message);
    }
}

fn what_does_not_fit_is_refused(gpu: &str) {
    let (empty, small, directory) =
        (TestFile::zeros(0), TestFile::random(5000), tempfile::tempdir().unwrap());
    let directory = directory.path().display();
    assert!(Command::new("mkfifo").arg(format!("{directory}/pipe")).status().unwrap().success());
    symlink(small.to_string(), format!("{directory}/link")).unwrap();
    let cases = [
        (format!("--ctrl={directory}/missing"), "missing: No such file or directory"),
        (format!("--block-device={directory}/missing"), "missing: No such file or directory"),
        (format!("--ctrl={empty}"), "is empty"),
        (format!("--ctrl={directory}"), "is a directory"),
        (format!("--ctrl={directory}/pipe"), "is a pipe or socket"),
        (
            format!("--ctrl={small} --threads=1 --chunks=2"),
            "16 blocks from block 0 reach past the end",
        ),
        (format!("--ctrl={small} --offset=10"), "block 10 is past the end"),
        (format!("--ctrl={small} --output={directory}/link"), "is the input"),
        (format!("--ctrl={small} --output={directory}/no/such"), "cannot write"),
        (format!("--ctrl={small} --output={directory}"), "Is a directory"),
        ("--offset=0xffffffffffffffff".into(), "is past the end"),
        (
            "--ctrl=emu:block=4K --io-size=512".into(),
            "not a whole number of emu's 4096-byte blocks",
        ),
        ("--threads=100M --io-size=1M --random".into(), "of memory free"),
        ("--ctrl=emu:queues=4 --queues=5".into(), "cannot make 5 queue pairs: emu has 4"),
        ("--namespace=2".into(), "no active namespace 2"),
    ];
    for (flags, message) in cases {
        assert_refused(run(&format!("{gpu} {flags}")), 1, message);
    }
    assert_eq!(small.bytes(), TestFile::random(5000).bytes());
}

#[test]
fn a_missing_gpu_is_never_replaced_unasked() {
    assert_refused(run("--gpu=99"), 1, "there is no GPU 99");
    let ended = finish(command("--ctrl=emu").env("CUDA_VISIBLE_DEVICES", ""));
    assert_refused(ended, 1, "--gpu=cpu runs the same code");
}

mod compiler {
    mod gpu {
        use crate::{bad_input::assert_refused, run::*};

        #[test]
        #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
        fn a_missing_nvrtc_is_named() {
            assert_refused(
                finish(command("").env("NVM_NVRTC", "/missing/libnvrtc.so")),
                1,
                "cannot load NVRTC",
            );
        }

        #[test]
        #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
        fn a_cache_that_cannot_be_written_does_no_harm() {
            finish(command("--gpu=0").env("XDG_CACHE_HOME", "/dev/null")).succeeded();
        }
    }
}
