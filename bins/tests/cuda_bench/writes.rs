//! `--rw=write` and `--rw=mixed`, and what they refuse to overwrite.

use std::os::unix::fs::FileExt;

use nvm_gpu::internals::pattern;

use crate::run::{TestFile, run, verified};

on_simulator_and_gpu![writes_are_read_back, a_file_gets_a_new_generation_and_keeps_its_length];

fn writes_are_read_back(gpu: &str) {
    let file = TestFile::zeros(6 << 20);
    for drive in [&file.to_string(), "emu:size=6M,reorder=1", "emu-gpu:size=6M,mdts=8K"] {
        for flags in [
            "--rw=write -t 70 -n 4 -p 3",
            "--rw=mixed -t 200 --random --inflight=3 -n 6",
            "--rw=mixed -t 40 --duration=100ms --path=staged",
        ] {
            verified(&format!("{gpu} --ctrl={drive} {flags}"));
        }
    }
}

fn a_file_gets_a_new_generation_and_keeps_its_length(gpu: &str) {
    let file = TestFile::zeros(1_000_003);
    let write = |engine| {
        verified(&format!(
            "{gpu} --ctrl={file} --rw=write --chunks=all --offset=8 --engine={engine}"
        ));
        let bytes = file.bytes();
        assert_eq!((bytes.len(), &bytes[..4096]), (1_000_003, &[0; 4096][..]));
        pattern::generation_of(&bytes[4096..], 4096).unwrap()
    };
    let generations = ["auto", "io_uring", "pread"].map(write);
    assert!(
        generations[0] != 0 && generations[0] != generations[1] && generations[1] != generations[2]
    );
}

#[test]
fn data_is_overwritten_only_with_force() {
    let data = TestFile::random(1 << 20);
    // A signature at either end protects a drive whose range is empty.
    let signed = [1080, (64 << 20) - 512].map(|offset| {
        let file = TestFile::zeros(64 << 20);
        file.file().write_all_at(b"signature", offset).unwrap();
        file
    });
    for (file, offset) in [(&data, 0), (&signed[0], 40000), (&signed[1], 40000)] {
        let (before, flags) =
            (file.bytes(), format!("--gpu=cpu --ctrl={file} --rw=write --offset={offset}"));
        run(&flags).failed(1, "is neither zeros nor the test pattern\nhelp: pass --force");
        assert!(file.bytes() == before);
        verified(&format!("{flags} --force"));
        assert!(file.bytes() != before);
    }
}
