//! Verified runs of every shape, on every kind of drive.

use std::os::unix::fs::FileExt;

use crate::run::{TestFile, run, verified};

on_simulator_and_gpu![
    the_runs_that_break_libnvm,
    a_sweep_of_shapes,
    far_offsets,
    a_million_threads,
    timed_runs
];

#[test]
fn no_flags_at_all_is_a_verified_run() {
    let stderr = run("").succeeded().stderr;
    assert!(stderr.contains("Verified              : yes"), "{stderr}");
    assert_eq!(stderr.contains("there is no GPU"), stderr.contains("CPU simulator"), "{stderr}");
}

fn the_runs_that_break_libnvm(gpu: &str) {
    let file = TestFile::random(5 << 20);
    for drive in [&file.to_string(), "emu", "emu-gpu"] {
        for (flags, commands, pages) in [
            ("", 1024, 1024),
            ("--threads=1 --pages=1 --chunks=1", 1, 1),
            ("--threads=8 --pages=8 --chunks=1", 8, 64),
        ] {
            let report = verified(&format!("{gpu} --ctrl={drive} {flags}"));
            assert_eq!(
                (&report["commands"], &report["bytes"]),
                (&commands.into(), &(pages * 4096).into())
            );
        }
    }
}

fn a_sweep_of_shapes(gpu: &str) {
    // Threads, chunks, a chunk's bytes, and more flags.
    let workloads = [
        (1, 70, 4096, "--depth=1"),
        (2, 9, 8192, "--inflight=5 --depth=3"),
        (31, 3, 12288, "--depth=2 --double-buffer"),
        (32, 40, 4096, "--depth=31"),
        (33, 5, 69632, "--depth=32 --queues=2 --random"),
        (100, 7, 4096, "--depth=63 --queues=1 --inflight=3 --double-buffer"),
        (257, 2, 20480, "--depth=64 --queues=5"),
        (1000, 3, 4096, "--depth=1023 --queues=1 --inflight=2"),
        (4097, 2, 4096, "--depth=2000 --queues=2 --random --seed=7"),
        (3, 2, 5 << 20, "--depth=7"),
    ];
    let controllers = [
        "block=512",
        "block=4K,mdts=8K",
        "mqes=2,dstrd=0",
        "mqes=100,reorder=1,mdts=0",
        "block=1K,mdts=32K,dstrd=6",
    ];
    let file = TestFile::random(36 << 20);
    for (index, (threads, chunks, bytes, flags)) in workloads.into_iter().enumerate() {
        let keys = |shift| controllers[(index + shift) % controllers.len()];
        let mut drives =
            vec![file.to_string(), format!("emu:{}", keys(0)), format!("emu-gpu:{}", keys(1))];
        drives.push(format!("emu-gpu:{} --path=staged", keys(2)));
        if gpu == "--gpu=cpu" {
            // A GPU takes the staged path to these by itself.
            drives.extend([
                format!("{file} --path=staged"),
                format!("emu:{} --path=staged", keys(3)),
            ]);
        }
        for drive in drives {
            let pages = bytes / 4096;
            let report = verified(&format!(
                "{gpu} --ctrl={drive} -t {threads} -n {chunks} -p {pages} {flags}"
            ));
            assert_eq!(report["bytes"], threads * chunks * bytes, "{drive}");
        }
    }
    for size in [512, 1536, 4608] {
        for drive in [&file.to_string(), "emu", "emu-gpu"] {
            let report =
                verified(&format!("{gpu} --ctrl={drive} -t 70 -n 9 --io-size={size} --offset=3"));
            assert_eq!(
                (&report["commands"], &report["bytes"]),
                (&630.into(), &(630 * size).into())
            );
        }
    }
    verified(&format!("{gpu} --ctrl=emu:block=64K"));
    verified(&format!("{gpu} --ctrl=emu-gpu:block=64K --ordering=read"));
}

fn far_offsets(gpu: &str) {
    let (data, file, output) =
        (TestFile::random(1 << 20).bytes(), TestFile::zeros(0), TestFile::zeros(0));
    // Each run crosses its boundary: byte 2^32, then block 2^32.
    for block in [(1u64 << 23) - 1000, (1 << 32) - 1000] {
        file.file().write_all_at(&data, block * 512).unwrap();
        let range = format!("{gpu} --offset={block} --threads=64 --chunks=4 --output={output}");
        verified(&format!("{range} --ctrl={file}"));
        assert!(output.bytes() == data);
        for drive in ["emu", "emu-gpu"] {
            verified(&format!("{range} --ctrl={drive}:size=8T"));
            let words =
                (0..1 << 17).flat_map(|word: u64| (block * 512 + word * 8 + 1).to_le_bytes());
            assert!(output.bytes().into_iter().eq(words), "{drive}");
        }
    }
}

fn a_million_threads(gpu: &str) {
    let report = verified(&format!("{gpu} --ctrl=emu --threads=1000003 --chunks=1 --io-size=512"));
    assert_eq!(report["commands"], 1_000_003);
}

fn timed_runs(gpu: &str) {
    let file = TestFile::random(300_000);
    for drive in [&file.to_string(), "emu:size=1M", "emu-gpu:size=1M --random"] {
        let report =
            verified(&format!("{gpu} --ctrl={drive} --threads=100 --inflight=2 --duration=200ms"));
        assert!(report["seconds"].as_f64().unwrap() >= 0.19, "{report}");
        assert!(report["commands"].as_u64().unwrap() >= 100, "{report}");
    }
}
