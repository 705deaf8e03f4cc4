//! Runs that are disturbed, or on a lesser GPU, and must succeed all the same.

use std::{thread, time::Duration};

use crate::run::{command, finish, signal, start, start_kernel, watch};

on_simulator_and_gpu![
    stopped_and_continued,
    beside_other_processes,
    under_a_displays_watchdog,
    without_gpudirect_auto_is_staged_and_says_why,
];

fn stopped_and_continued(gpu: &str) {
    for drive in ["emu:latency=1ms", "emu-gpu:latency=1ms"] {
        let flags = format!("{gpu} --ctrl={drive} -t 64 --duration=2s --timeout=300ms --verify");
        let child = start_kernel(&flags);
        signal(&child, libc::SIGSTOP);
        thread::sleep(Duration::from_millis(1200));
        signal(&child, libc::SIGCONT);
        watch(child, flags, |_| {}).succeeded();
    }
}

/// A GPU gives each process a few milliseconds at a time, so here every turn outlasts the timeout.
fn beside_other_processes(gpu: &str) {
    let (threads, timeout) = if gpu == "--gpu=cpu" { (64, "1s") } else { (4096, "1ms") };
    let runs = ["emu-gpu", "emu-gpu:latency=100us", "emu"].map(|drive| {
        let flags =
            format!("{gpu} --ctrl={drive} -t {threads} --duration=2s --timeout={timeout} --verify");
        (start(&mut command(&flags)), flags)
    });
    for (child, flags) in runs {
        watch(child, flags, |_| {}).succeeded();
    }
}

/// The CPU simulator ends a kernel after three seconds, as such a GPU would.
fn under_a_displays_watchdog(gpu: &str) {
    let flags = format!("{gpu} --ctrl=emu -t 64 --rw=mixed --duration=3500ms --verify --json");
    let report = finish(command(&flags).env("NVM_TEST_GPU_IS", "display")).report();
    assert!(report["seconds"].as_f64().unwrap() >= 3.5 && report["verified"] == true);
    assert!(report["warnings"].to_string().contains("launches were short"));
}

fn without_gpudirect_auto_is_staged_and_says_why(gpu: &str) {
    let flags = format!("{gpu} --ctrl=emu-gpu -t 64 --verify --json");
    let ended = finish(command(&flags).env("NVM_TEST_GPU_IS", "geforce"));
    let path = ended.stderr.lines().find(|line| line.starts_with("Path")).unwrap().to_owned();
    assert!(path.contains("staged (") && path.contains("has no GPUDirect RDMA"), "{path}");
    assert_eq!(ended.report()["path"], "staged");
}
