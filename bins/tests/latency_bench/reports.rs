//! Sweeps, CSV, the HdrHistogram log, the web page, warnings and the fio command.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    process::Command,
};

use base64::prelude::*;
use hdrhistogram::{
    Histogram,
    serialization::{
        Deserializer,
        interval_log::{IntervalLogIterator, LogEntry},
    },
};
use nix::fcntl::{FallocateFlags, fallocate};
use serde_json::Value;
use tempfile::TempDir;

use crate::run::{TestFile, command_of, finish, run};

/// Each benchmark, with flags for a short run.
const BOTH: [(&str, &str); 2] =
    [("nvm-latency-bench", "-i 2"), ("nvm-cuda-bench", "--gpu=cpu --threads=64 --chunks=2")];

fn directory() -> TempDir {
    TempDir::new_in("/var/tmp").unwrap()
}

/// Runs a benchmark in `directory`, and has it write every kind of report there.
fn report_in(directory: &Path, tool: &str, flags: &str, drive: &str) -> Value {
    let mut command =
        command_of(tool, &format!("{flags} --json --csv=csv --hdr=hdr --report=html"));
    finish(command.arg(format!("--ctrl={drive}")).current_dir(directory)).report()
}

fn csv_rows(directory: &Path) -> Vec<BTreeMap<String, String>> {
    let mut reader = csv::Reader::from_path(directory.join("csv")).unwrap();
    reader.deserialize().map(Result::unwrap).collect()
}

fn histograms(directory: &Path) -> Vec<(String, Histogram<u64>)> {
    let log = fs::read(directory.join("hdr")).unwrap();
    let intervals = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) => Some(interval),
        _ => None,
    });
    let decoded = intervals.map(|interval| {
        let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
        let histogram = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
        (interval.tag().unwrap().as_str().to_owned(), histogram)
    });
    decoded.collect()
}

#[test]
fn every_form_of_a_sweep_has_the_same_figures() {
    for (tool, flags) in BOTH {
        for (axis, values, key) in [
            ("size", [512, 8704], "io_size"),
            ("depth", [1, 7], "depth"),
            ("queues", [1, 2], "queues"),
            ("threads", [1, 3], "threads"),
        ] {
            let directory = directory();
            let flags = format!("{flags} --sweep={axis}={},{}", values[0], values[1]);
            let object = report_in(directory.path(), tool, &flags, "emu:reorder=1");
            let (rows, histograms) = (csv_rows(directory.path()), histograms(directory.path()));
            let page = fs::read_to_string(directory.path().join("html")).unwrap();
            assert_eq!((&object["sweep"], rows.len(), histograms.len()), (&axis.into(), 2, 2));
            assert_eq!(page.matches("<svg").count(), 3);
            for (index, value) in values.into_iter().enumerate() {
                let (run, row, (tag, histogram)) =
                    (&object["runs"][index], &rows[index], &histograms[index]);
                assert_eq!((&run["workload"][key], &row[key]), (&value.into(), &value.to_string()));
                assert_eq!(row["commands"], run["commands"].to_string());
                assert_eq!(row["p9999_ns"], run["latency_ns"]["p9999"].to_string());
                assert_eq!(*tag, format!("{axis}={value}/read"));
                assert_eq!(run["commands"], histogram.len(), "{tool} {flags}");
                let median = histogram.value_at_quantile(0.5) as f64;
                assert!((median / run["latency_ns"]["p50"].as_f64().unwrap() - 1.0).abs() < 0.002);
                assert!(page.contains(&format!(
                    "<td>{tag}</td><td>{:.0}</td>",
                    run["iops"].as_f64().unwrap()
                )));
            }
        }
    }
}

#[test]
fn a_long_sweep_has_several_plots_and_every_fio_command() {
    let (directory, depths) = (directory(), (1..=15).map(|depth| depth.to_string()));
    let sweep = format!("--sweep=depth={}", depths.collect::<Vec<_>>().join(","));
    let mut command = command_of(crate::TOOL, &format!("-i 1 --write {sweep} --report=html"));
    let stderr = finish(command.current_dir(&directory)).succeeded().stderr;
    assert_eq!(stderr.matches(": fio --name=").count(), 30, "{stderr}");

    // Two of latency for each phase, and two of throughput.
    let page = fs::read_to_string(directory.path().join("html")).unwrap();
    assert_eq!(page.matches("<svg").count(), 6);
    let workload =
        "<td>depth=15/read</td><td>sequential</td><td>4 KiB</td><td>1</td><td>1</td><td>15</td>";
    assert!(page.contains(workload));
}

#[test]
fn writes_and_reads_are_reported_apart() {
    let directory = directory();
    let object = report_in(directory.path(), crate::TOOL, "--write -i 1", "emu");
    assert_eq!(
        (&object["workload"]["rw"], &object["write"]["workload"]["rw"]),
        (&"read".into(), &"write".into())
    );
    let kinds: Vec<_> = csv_rows(directory.path()).iter().map(|row| row["rw"].clone()).collect();
    let tags: Vec<_> = histograms(directory.path()).into_iter().map(|(tag, _)| tag).collect();
    assert!(kinds == ["write", "read"] && tags == kinds);
}

#[test]
fn a_hostile_name_stays_text() {
    let name = "=cmd|'x'!A1,\"<script>alert(1)<img src=x onerror=y>&amp;\n$(touch run);a:b";
    for (tool, flags) in BOTH {
        let directory = directory();
        fs::write(directory.path().join(name), vec![1; 1 << 20]).unwrap();
        let object = report_in(directory.path(), tool, flags, name);
        assert_eq!(object["ctrl"], name);
        assert_eq!(csv_rows(directory.path())[0]["ctrl"], format!("'{name}"));

        let page = fs::read_to_string(directory.path().join("html")).unwrap();
        assert!(page.contains("&quot;&lt;script&gt;alert(1)&lt;img src=x onerror=y&gt;&amp;amp;"));
        for markup in ["<script", "<img", "<link", "href=", "url("] {
            assert!(!page.contains(markup), "{markup}");
        }
        assert_eq!(fio(&object, directory.path())["read"]["io_bytes"], object["bytes"]);
        assert!(!directory.path().join("run").exists());
    }
}

/// Runs the command in a report, and returns fio's totals.
fn fio(report: &Value, directory: &Path) -> Value {
    let mut command = format!("{} --output-format=json", report["fio"].as_str().unwrap());
    if fs::read_to_string("/proc/self/status").unwrap().contains("Seccomp:\t2") {
        // A container may forbid io_uring.
        command = command.replace("--ioengine=io_uring", "--ioengine=libaio");
    }
    let ended =
        finish(Command::new("sh").args(["-c", &command]).current_dir(directory)).succeeded();
    let object: Value =
        serde_json::from_str(&ended.stdout[ended.stdout.find('{').unwrap()..]).unwrap();
    object["jobs"][0].clone()
}

#[test]
fn the_fio_command_does_the_same_job() {
    let (directory, file) = (directory(), TestFile::zeros(4 << 20));
    for (tool, flags) in [
        (crate::TOOL, "-i 3"),
        (crate::TOOL, "-i 2 -q no=1,cmds=8,prps=2 -q no=2,cmds=8,prps=2 --pages=64 --offset=3"),
        (crate::TOOL, "-i 2 --random --bw --write"),
        (crate::TOOL, "-i 1 -q no=1,size=512 -q no=2,size=512 --parallel --blocks=50 --rate=2000"),
        ("nvm-cuda-bench", "--gpu=cpu --threads=64 --chunks=4 --queues=2 --pages=2"),
        ("nvm-cuda-bench", "--gpu=cpu --random --rw=write --force"),
    ] {
        let object =
            report_in(directory.path(), tool, &format!("{flags} --force"), &file.to_string());
        for report in [&object, &object["write"]].into_iter().filter(|report| !report.is_null()) {
            let totals = &fio(report, directory.path())[report["workload"]["rw"].as_str().unwrap()];
            let (theirs, ours) = (
                [&totals["io_bytes"], &totals["total_ios"]],
                [&report["bytes"], &report["commands"]],
            );
            assert_eq!(theirs, ours, "{}", report["fio"]);
        }
    }
}

#[test]
fn the_fio_command_buffers_and_flushes_as_the_run_did() {
    let (directory, file) = (directory(), TestFile::zeros(4 << 20));
    let command = |tool, flags| {
        let object = report_in(directory.path(), tool, flags, &file.to_string());
        object.get("write").unwrap_or(&object)["fio"].as_str().unwrap().to_owned()
    };
    let buffered = command("nvm-cuda-bench", "--gpu=cpu --rw=write");
    assert!(!buffered.contains("--direct=1") && !buffered.contains("sync"), "{buffered}");
    let flushed = command(crate::TOOL, "--write -i2 --pages=16");
    assert!(!flushed.contains("--direct=1") && flushed.contains("--fdatasync=16"), "{flushed}");
}

#[test]
fn the_fio_command_takes_a_name_that_is_no_text() {
    let (directory, name) = (directory(), OsStr::from_bytes(b"\xff\x1b[2J'\r\n"));
    fs::write(directory.path().join(name), vec![1; 1 << 20]).unwrap();
    let mut command = command_of(crate::TOOL, "-i1 --json --ctrl");
    let object = finish(command.arg(name).current_dir(&directory)).report();
    assert!(!object["fio"].as_str().unwrap().contains(['\x1b', '\r']));
    assert_eq!(fio(&object, directory.path())["read"]["io_bytes"], object["bytes"]);
}

#[test]
fn the_fio_command_leaves_a_files_length() {
    let (directory, file) = (directory(), TestFile::zeros(100_003));
    let flags = "-q no=1,size=512 --write --duration=50ms --bw";
    let object = report_in(directory.path(), crate::TOOL, flags, &file.to_string());
    assert!(fio(&object["write"], directory.path())["write"]["total_ios"].as_u64() > Some(0));
    assert_eq!(file.bytes().len(), 100_003);
}

#[test]
fn holes_and_the_page_cache_are_warned_of() {
    for (tool, flags) in BOTH {
        let warnings = |file: &TestFile| {
            let flags = format!("{flags} --ctrl={file} --engine=mmap --json");
            finish(&mut command_of(tool, &flags)).report()["warnings"].to_string()
        };
        let (holes, data) =
            (warnings(&TestFile::zeros(1 << 20)), warnings(&TestFile::random(1 << 20)));
        assert!(holes.contains("100% of the range seems never to have been written"), "{holes}");
        assert!(data.contains("from the page cache") && !data.contains("never"), "{data}");
    }
}

#[test]
fn reserved_space_is_unwritten_even_when_it_is_cached() {
    let file = TestFile::zeros(0);
    fallocate(file.file(), FallocateFlags::empty(), 0, 1 << 20).unwrap();
    let warnings = || run(&format!("-i1 --ctrl={file} --json")).report()["warnings"].to_string();
    assert!(file.bytes() == [0; 1 << 20] && warnings().contains("100% of the range seems never"));
    file.file().write_all_at(&[1; 900 << 10], 0).unwrap();
    assert!(warnings().contains("12% of the range seems never"), "{}", warnings());
}

#[test]
fn a_file_in_memory_is_warned_of_whatever_the_engine() {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    fs::write(&file, vec![1; 1 << 20]).unwrap();
    for (tool, flags) in BOTH.into_iter().chain([(crate::TOOL, "-i1 --write --force")]) {
        for engine in ["auto", "pread", "io_uring"] {
            let flags =
                format!("{flags} --ctrl={} --engine={engine} --json", file.path().display());
            let ended = finish(&mut command_of(tool, &flags));
            // tmpfs takes O_DIRECT only from Linux 6.6.
            if !ended.stderr.contains("cannot use the io_uring engine") || engine != "io_uring" {
                let object = ended.report();
                let warnings = object.get("write").unwrap_or(&object)["warnings"].to_string();
                assert!(warnings.contains("it is on tmpfs"), "{flags}: {warnings}");
            }
        }
    }
}

#[test]
fn the_terminal_histogram_holds_every_command() {
    let stderr = run("-d emu:reorder=1 -i 2").succeeded().stderr;
    let rows = stderr.lines().filter_map(|line| line.strip_prefix("  up to "));
    let counts = rows.map(|row| row.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap());
    assert_eq!(counts.sum::<u64>(), 512, "{stderr}");
}

#[test]
fn a_report_to_stdout_is_appended() {
    let directory = directory();
    let line = format!("{} -i 1 --csv=/dev/stdout >>log", crate::run::program().display());
    finish(Command::new("sh").arg("-ec").arg(format!("{line}; {line}")).current_dir(&directory))
        .succeeded();
    assert_eq!(fs::read_to_string(directory.path().join("log")).unwrap().lines().count(), 4);
}
