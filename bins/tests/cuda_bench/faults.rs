//! A run that goes wrong ends, says why, and prints no rate.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::run::{command, finish, run, signal, start_kernel, verified, watch};

on_simulator_and_gpu![
    each_fault_is_named_on_emu,
    each_fault_is_named_on_emu_gpu,
    lazy_data_needs_the_ordering_read,
    a_signal_stops_the_kernel,
];

/// Each with the flags that it needs, and what is said.
const FAULTS: [(&str, &str, &str); 11] = [
    ("error-lba=80", "", "failed: unrecovered read error (NVMe status 0x281)"),
    ("error-lba=80", "--rw=write", "write at block 80 of"),
    ("corrupt-lba=83", "--stats", "verification failed: block 83, from its byte 96"),
    ("lose=50", "", "is not the test pattern"),
    ("lose=2", "--threads=1 --chunks=1", "block 0, from its byte 0"),
    // The check for data that must not be overwritten comes first, and takes commands too.
    ("lose=2000", "--rw=write --chunks=80", "is not what was written"),
    ("drop=50", "--timeout=300ms", "within 300ms"),
    ("late=50@1h", "--timeout=300ms", "within 300ms"),
    ("stray=50", "", "was not in flight"),
    ("fatal=50", "--timeout=1h", "fatal status"),
    ("vanish=50", "--timeout=1h", "the controller is gone"),
];

fn each_fault_is_named(gpu: &str, drive: &str, path: &str) {
    for (fault, flags, message) in FAULTS {
        let flags = format!("{gpu} --ctrl={drive}:{fault} --path={path} {flags} --verify --json");
        let report: Value = serde_json::from_str(&run(&flags).failed(1, message).stdout).unwrap();
        assert!(report["errors"].as_u64().unwrap() >= 1 && report["verified"] == false, "{report}");
        assert!(report["error"]["message"].as_str().unwrap().contains(message));
    }
}

fn each_fault_is_named_on_emu(gpu: &str) {
    each_fault_is_named(gpu, "emu", "staged");
    // The CPU can write only the CPU simulator's memory.
    if gpu == "--gpu=cpu" {
        each_fault_is_named(gpu, "emu", "direct");
    }
}

fn each_fault_is_named_on_emu_gpu(gpu: &str) {
    each_fault_is_named(gpu, "emu-gpu", "direct");
    each_fault_is_named(gpu, "emu-gpu", "staged");
}

fn lazy_data_needs_the_ordering_read(gpu: &str) {
    for drive in ["emu-gpu"].into_iter().chain((gpu == "--gpu=cpu").then_some("emu")) {
        let flags = format!("{gpu} --ctrl={drive}:lazy-data=1 --path=direct -t 100");
        let ended = run(&format!("{flags} --ordering=native --verify"));
        let message = if drive == "emu" { "did not arrive" } else { "is not the test pattern" };
        ended.failed(1, message);
        let report = verified(&format!("{flags} --ordering=read"));
        assert!(report["ordering_commands"].as_u64().unwrap() > 0 && report["commands"] == 3200);
        // A GPU that says so gets it unasked.
        let flags = format!("{flags} --verify");
        finish(command(&flags).env("NVM_TEST_GPU_IS", "unordered")).succeeded();
    }
}

fn a_signal_stops_the_kernel(gpu: &str) {
    for (number, drive) in [(libc::SIGINT, "emu-gpu"), (libc::SIGTERM, "emu:drop=9")] {
        let child =
            start_kernel(&format!("{gpu} --ctrl={drive} -t 2000 --duration=1h --timeout=1h"));
        let sent = Instant::now();
        signal(&child, number);
        watch(child, drive.into(), |_| {}).failed(1, "interrupted");
        println!("{drive}: the process ended {:.0?} after the signal", sent.elapsed());
        // The CPU simulator shares its CPUs with the other tests.
        assert!(sent.elapsed() < Duration::from_secs(if gpu == "--gpu=cpu" { 20 } else { 1 }));
    }
}
