//! Memory and threads stay within bounds.

use std::{fs, process::Command, time::Instant};

use crate::run::{TestFile, command, program, run, start, status, watch};

on_simulator_and_gpu![
    memory_grows_with_neither_the_file_nor_the_run,
    verifying_a_file_uses_every_cpu
];

fn memory_grows_with_neither_the_file_nor_the_run(gpu: &str) {
    let device = (gpu != "--gpu=cpu").then(|| nvm_gpu_sim::open_gpu(0).unwrap());
    let free = || device.as_ref().map_or(0, |device| device.free_memory().unwrap());
    // The most MiB of anonymous memory, which the pinned is part of, and of GPU memory.
    let peak = |length: u64, flags: &str| {
        let file = TestFile::zeros(length);
        let flags = format!("{gpu} --ctrl={file} --threads=512 --io-size=64K --verify {flags}");
        let (before, mut host, mut gpu) = (free(), 0, 0);
        let sample = |process| {
            host = host.max(status(process, "RssAnon") >> 10);
            gpu = gpu.max(before.saturating_sub(free()) >> 20);
        };
        watch(start(&mut command(&flags)), flags, sample).succeeded();
        (host, gpu)
    };
    // The first run may have to compile.
    peak(1 << 20, "");
    let pairs = [
        (peak(256 << 20, "--output=/dev/null"), peak(2560 << 20, "--output=/dev/null")),
        (peak(256 << 20, "--duration=100ms"), peak(256 << 20, "--duration=1s")),
    ];
    for (small, large) in pairs {
        println!("host and GPU MiB: {small:?}, and with ten times as much: {large:?}");
        assert!(
            small.0 > 0 && large.0 <= small.0 + 24 && large.1 <= small.1 + 2,
            "{small:?} {large:?}"
        );
    }
}

fn threads_named(process: u32, wanted: &str) -> Vec<std::path::PathBuf> {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let is_wanted = |task: &_| {
        fs::read_to_string(std::path::Path::join(task, "comm"))
            .is_ok_and(|name| name.trim_end() == wanted)
    };
    tasks.map(|task| task.path()).filter(|task| is_wanted(task.as_path())).collect()
}

fn verifying_a_file_uses_every_cpu(gpu: &str) {
    let is_real = gpu != "--gpu=cpu";
    let file = TestFile::random(if is_real { 1 << 30 } else { 16 << 20 });
    let threads = if is_real { 16384 } else { 256 };
    let flags = format!("{gpu} --ctrl={file} --threads={threads} --random --duration=1s");
    let (verified, mut checkers) = (format!("{flags} --verify"), 0);
    // The first run may have to compile.
    let sample = |process| checkers = checkers.max(threads_named(process, "nvm-verify").len());
    watch(start(&mut command(&verified)), verified.clone(), sample).succeeded();
    assert_eq!(checkers, nvm_gpu::internals::system::available_cpus());
    if is_real {
        let [plain, checked] = [flags, verified].map(|flags| {
            let start = Instant::now();
            run(&flags).succeeded();
            start.elapsed().as_secs_f64()
        });
        println!("a run of 1 s takes {plain:.2} s, and {checked:.2} s with --verify");
        assert!(checked - plain < 3.0);
    }
}

#[test]
fn controller_threads_respect_the_affinity_and_sleep_when_idle() {
    let allowed = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = allowed.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let cpu = allowed.trim().split([',', '-']).next().unwrap();
    let flags = "--gpu=cpu --ctrl=emu:late=2@2s --queues=16 --threads=1 --chunks=1";
    let child =
        start(Command::new("taskset").args(["-c", cpu]).arg(program()).args(flags.split(' ')));
    let (mut threads, mut busy_ns) = (0, 0);
    let sample = |process| {
        let found = threads_named(process, "nvm-controller");
        threads = threads.max(found.len());
        let times = found.iter().filter_map(|task| fs::read_to_string(task.join("schedstat")).ok());
        busy_ns =
            busy_ns.max(times.filter_map(|text| text.split(' ').next()?.parse::<u64>().ok()).sum());
    };
    watch(child, flags.into(), sample).succeeded();
    assert_eq!(threads, 1);
    assert!((1..200_000_000).contains(&busy_ns), "{busy_ns} ns of CPU in two idle seconds");
}
