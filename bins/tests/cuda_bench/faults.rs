//! A run that goes wrong ends, says why, and prints no rate.

use std::{
    io::{BufRead, BufReader},
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::run::{command, run, start, watch};

on_host_and_gpu![each_fault_is_named, a_signal_stops_the_kernel];

fn each_fault_is_named(gpu: &str) {
    let faults = [
        (
            "error-lba=80",
            "",
            "read at block 80 of emu failed: unrecovered read error (NVMe status 0x281)",
        ),
        ("error-lba=80", "--rw=write", "write at block 80 of emu failed: write fault"),
        ("corrupt-lba=83", "--stats", "verification failed: block 83, from its byte 96"),
        ("lose=50", "", "is not the test pattern"),
        ("lose=50", "--rw=write", "is not what was written"),
        ("lose=2", "--threads=1 --chunks=1 --path=staged", "block 0, from its byte 0"),
        ("drop=50", "--timeout=1s", "did not complete within 1s"),
        ("stray=50", "", "was not in flight"),
        ("fatal=50", "--timeout=1h", "fatal status"),
        ("vanish=50", "--timeout=1h", "the controller is gone"),
    ];
    for (fault, flags, message) in faults {
        let ended =
            run(&format!("{gpu} --ctrl=emu:{fault} {flags} --verify --json")).failed(1, message);
        let report: Value = serde_json::from_str(&ended.stdout).unwrap();
        assert!(report["errors"].as_u64().unwrap() >= 1 && report["verified"] == false, "{report}");
        assert!(report["error"]["message"].as_str().unwrap().contains(message));
    }
}

fn a_signal_stops_the_kernel(gpu: &str) {
    for (signal, drive) in [(libc::SIGINT, "emu-gpu"), (libc::SIGTERM, "emu:drop=9")] {
        let mut child = start(&mut command(&format!(
            "{gpu} --ctrl={drive} -t 2000 --duration=1h --timeout=1h"
        )));
        // The last line before the launch.
        let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("Queues")));
        std::thread::sleep(Duration::from_millis(300));
        let sent = Instant::now();
        // SAFETY: it signals our own child, which has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        watch(child, drive.into(), |_| {}).failed(1, "interrupted");
        assert!(sent.elapsed() < Duration::from_secs(20));
    }
}
