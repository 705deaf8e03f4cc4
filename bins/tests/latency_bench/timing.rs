//! Times and memory. A busy machine can only make things slower, so only that side is asserted.

use std::{collections::BTreeSet, fs};

use serde_json::Value;

use crate::run::{command, command_of, finish, run, start, status, verified, watch};

on_simulator_and_gpu![injected_percentiles_show_from_gpu_threads];

const TAILED: &str = "--ctrl=emu:latency=80us,tail=5ms@0.001";

fn number(report: &Value, place: &str) -> f64 {
    report.pointer(place).and_then(Value::as_f64).unwrap()
}

/// Of 20,000 commands, p99.99 is the third slowest, and about twenty take the tail.
fn assert_injected_percentiles(report: &Value) {
    let at = ["p50", "p99", "p999", "p9999", "max"]
        .map(|key| number(report, &format!("/latency_ns/{key}")));
    println!("{}", report["latency_ns"]);
    assert!(number(report, "/commands") >= 20_000.0 && at.is_sorted(), "{report}");
    assert!(at[0] >= 79_000.0 && at[3] >= 4_950_000.0, "{report}");
    assert!(at[4] <= number(report, "/seconds") * 1e9, "{report}");
}

#[test]
fn injected_percentiles_show() {
    for mode in ["", "--bw"] {
        assert_injected_percentiles(&verified(&format!(
            "{TAILED} -q no=1,cmds=32,prps=1 -i 80 {mode}"
        )));
    }
}

fn injected_percentiles_show_from_gpu_threads(gpu: &str) {
    let flags = format!("{gpu} {TAILED} --threads=32 --chunks=640 --json");
    assert_injected_percentiles(&finish(&mut command_of("nvm-cuda-bench", &flags)).report());
}

#[test]
fn a_stall_counts_against_every_command_that_fell_due_in_it() {
    let report = verified("-d emu:late=5@400ms -q no=1,cmds=1,prps=1 --rate=1000 --pages=500 -i 1");
    // 400 fell due in the stall, and 250 of them had 150 ms or more to wait.
    assert!(number(&report, "/latency_ns/p50") >= 140e6, "{report}");
    assert!(number(&report, "/seconds") >= 0.499, "{report}");
}

#[test]
fn a_rate_is_shared_among_queues_and_a_shortfall_is_told() {
    let report = verified("-q no=1,prps=1 -q no=2,prps=1 --rate=2000 --duration=500ms");
    assert!(
        number(&report, "/commands") <= 1000.0 && number(&report, "/iops") <= 2010.0,
        "{report}"
    );
    let behind = verified("-d emu:iops=1000 --rate=5000 --duration=200ms");
    assert!(behind["warnings"].to_string().contains("did not keep up"), "{behind}");
}

#[test]
fn a_warm_up_is_not_measured() {
    for mode in ["", "--bw", "--rate=100"] {
        let report = verified(&format!("-d emu:late=1@2s --pages=1 -i 3 --warmup=1ms {mode}"));
        assert!(report["commands"] == 3 && number(&report, "/seconds") < 2.0, "{report}");
    }
}

#[test]
fn the_timeline_adds_up_to_the_run() {
    let report = verified("-d emu:iops=2000 --bw --duration=2600ms");
    let timeline = report["timeline"].as_array().unwrap();
    let (mut commands, mut start) = (0.0, 0.0);
    for interval in timeline {
        commands += number(interval, "/iops") * (number(interval, "/seconds") - start);
        start = number(interval, "/seconds");
    }
    assert!(timeline.len() >= 2 && start >= 2.6, "{report}");
    assert!((commands - number(&report, "/commands")).abs() < 1.0, "{report}");
    assert!(number(&report, "/iops") <= 2100.0, "{report}");
}

#[test]
fn one_lost_command_among_many_times_out() {
    run("-d emu:drop=100 --bw --duration=100s --timeout=300ms")
        .failed(1, "read at block 792 of emu: no completion within 300ms");
}

#[test]
fn memory_grows_with_neither_the_range_nor_the_run() {
    let peak = |flags: &str| {
        let (flags, mut most) = (format!("-q no=1,cmds=1,prps=1 --stats=/dev/null {flags}"), 0);
        let sample = |process| most = most.max(status(process, "RssAnon"));
        watch(start(&mut command(&flags)), flags, sample).succeeded();
        most
    };
    // An idle machine takes a million samples in the longer run, from a list of 2^28 commands.
    let (small, large) =
        (peak("--bytes=1M --duration=300ms"), peak("--bytes=1T --random --duration=3s"));
    assert!(small > 0 && large <= small + 2048, "{small} KiB, then {large} KiB");
}

#[test]
fn threads_are_pinned_as_asked() {
    let allowed = |status: String| {
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        list.map(|list| list.trim().to_owned())
    };
    let own = allowed(fs::read_to_string("/proc/self/status").unwrap()).unwrap();
    let cpu = own.rsplit([',', '-']).next().unwrap();
    let (flags, mut seen) =
        (format!("-d emu:late=1@1s --pages=1 -i 1 --cpus={cpu}"), BTreeSet::new());
    let sample = |process| {
        let tasks = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
        let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        seen.extend(statuses.filter(|text| text.contains("nvm-queue\n")).filter_map(allowed));
    };
    watch(start(&mut command(&flags)), flags, sample).succeeded();
    assert!(seen.contains(cpu), "{seen:?}");
}
