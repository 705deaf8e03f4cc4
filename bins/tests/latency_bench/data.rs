//! The bytes: writing, verifying and saving them, in host and GPU memory.

use std::fs;

use nvm_gpu::internals::pattern;

use crate::run::{TestFile, run, verified};

on_simulator_and_gpu![
    data_and_queues_may_be_on_the_gpu,
    a_file_goes_through_the_gpu_to_a_drive_and_back,
    wrong_data_on_the_gpu_is_found,
];

fn data_and_queues_may_be_on_the_gpu(gpu: &str) {
    // The controller's threads can reach the CPU simulator's memory, but not a GPU's.
    let on_host = gpu == "--gpu=cpu";
    for mode in ["", "--bw", "--rate=20000", "--shared --write", "--random --write --bw"] {
        for (drive, location, path) in [
            ("emu:reorder=1", "local", if on_host { "direct" } else { "staged" }),
            ("emu-gpu", "local", "direct"),
            ("emu-gpu:mqes=8", "gpu", "direct"),
        ] {
            let queues = format!("-q no=1,prps=3,location={location} -q no=7,cmds=2,size=512");
            let report = verified(&format!("{gpu} -d {drive} {queues} --blocks=500 -i 2 {mode}"));
            assert_eq!((&report["path"], &report["initiator"]), (&path.into(), &"cpu".into()));
            assert_eq!(report["machine"]["gpu"].is_null(), on_host);
        }
    }
    if !on_host {
        run(&format!("{gpu} -d emu -q no=1,location=gpu"))
            .failed(1, "cannot put a queue in GPU memory");
    }
}

fn a_file_goes_through_the_gpu_to_a_drive_and_back(gpu: &str) {
    let (input, file, output) =
        (TestFile::random(307_200), TestFile::zeros(1 << 20), TestFile::zeros(0));
    for drive in ["emu-gpu", &file.to_string()] {
        verified(&format!("{gpu} -d {drive} -q no=1,prps=7 -i 1 -w --if={input} --of={output}"));
        assert!(output.bytes() == input.bytes(), "{drive}");
    }
    assert!(file.bytes()[..307_200] == input.bytes());
}

fn wrong_data_on_the_gpu_is_found(gpu: &str) {
    wrong_data_is_found_with(gpu);
}

#[test]
fn wrong_data_is_found() {
    wrong_data_is_found_with("");
}

fn wrong_data_is_found_with(flags: &str) {
    for buffers in ["", "--shared"] {
        for (fault, more, message) in [
            ("corrupt-lba=83", "", "block 83, from its byte 96, is not the test pattern"),
            ("lose=3", "", "block 16, from its byte 0, is not the test pattern"),
            ("lose=3", "--write", "block 16, from its byte 0, is not what was written"),
        ] {
            run(&format!("{flags} -d emu:{fault} {buffers} {more} -i 1 --verify"))
                .failed(1, message);
        }
    }
}

#[test]
fn an_input_is_written_at_the_offset_and_sets_the_length() {
    let (input, drive) = (TestFile::random(2 << 20), TestFile::zeros(3 << 20));
    let flags =
        format!("-d {drive} --input={input} --offset=3 -q no=1,prps=5 -q no=2 -i 1 --random");
    run(&format!("{flags} --verify")).failed(1, &format!("block 3 differs from {input} at byte 0"));
    assert_eq!(verified(&format!("{flags} --write"))["write"]["bytes"], 2 << 20);
    let mut expected = vec![0; 3 << 20];
    expected[1536..][..2 << 20].copy_from_slice(&input.bytes());
    assert!(drive.bytes() == expected);

    let longer = verified(&format!("{flags} --blocks=5000"));
    assert!(longer["warnings"].to_string().contains("has 2097152 of the range's 2560000 bytes"));
}

#[test]
fn each_parallel_queue_saves_a_file_without_padding() {
    let (drive, directory) = (TestFile::random(100_003), tempfile::tempdir().unwrap());
    let output = directory.path().join("copy").display().to_string();
    verified(&format!("-d {drive} -q no=1,prps=2 -q no=12 --parallel -i 1 -R {output}"));
    for id in [1, 12] {
        assert!(fs::read(format!("{output}-{id}")).unwrap() == drive.bytes());
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
}

#[test]
fn without_an_input_it_writes_a_new_generation_of_the_pattern() {
    let drive = TestFile::zeros(1_000_003);
    let generations =
        ["-i 2", "--bw --duration=50ms", "--random=shuffle --rate=50000 -i 1"].map(|mode| {
            let flags =
                format!("-d {drive} -q no=1,prps=4 -q no=2,prps=4 --write --warmup=5ms {mode}");
            let report = verified(&flags);
            let written = report["write"]["bytes"].as_u64().unwrap().min(4096) as usize;
            assert_eq!(drive.bytes().len(), 1_000_003);
            pattern::generation_of(&drive.bytes()[..written], 0).unwrap()
        });
    assert!(
        generations[0] != 0 && generations[0] != generations[1] && generations[1] != generations[2]
    );
}

#[test]
fn random_writes_cover_the_whole_drive_and_are_read_back() {
    let drive = TestFile::zeros(32 << 20);
    verified(&format!("-d {drive} --random --write -i 1"));
    for quarter in drive.bytes().chunks(8 << 20) {
        let written = quarter.chunks(4096).filter(|page| page[0] != 0).count();
        assert!((32..96).contains(&written), "{written} of 256");
    }
}

#[test]
fn data_is_overwritten_only_with_force() {
    let drive = TestFile::random(1 << 20);
    let (before, flags) = (drive.bytes(), format!("--ctrl={drive} --write -i 1"));
    run(&flags).failed(1, "is neither zeros nor the test pattern\nhelp: pass --force");
    assert!(drive.bytes() == before);
    verified(&format!("{flags} --force"));
    assert!(pattern::generation_of(&drive.bytes(), 0).is_some());
}
