//! What a run prints: libnvm's labels and columns, and the JSON object.

use crate::run::{run, verified};

on_simulator_and_gpu![
    libnvms_flags_labels_and_columns,
    the_json_object_adds_up,
    injected_timing_shows,
    heads_count_as_heads
];

fn libnvms_flags_labels_and_columns(gpu: &str) {
    let ended = run(&format!("{gpu} -c emu -i 1 -t 0x10 -n 010 --page 2 -s 8 -B Enabled --stat y"))
        .succeeded();
    let summary: Vec<_> =
        ended.stderr.lines().filter(|line| !line.starts_with("warning")).collect();
    assert!(summary[0].starts_with("CUDA device           : "));
    let expected = [
        "Controller page size  : 4096 B",
        "Namespace block size  : 512 B",
        "Number of threads     : 16",
        "Chunks per thread     : 8",
        "Pages per chunk       : 2",
        "Total number of pages : 256",
        "Total number of blocks: 2048",
        "Double buffering      : yes",
    ];
    assert_eq!(summary[1..9], expected);
    let value = |line: &str, label, unit| -> f64 {
        line.strip_prefix(label).unwrap().strip_suffix(unit).unwrap().parse().unwrap()
    };
    let microseconds = value(summary[summary.len() - 2], "Event time elapsed    : ", " µs");
    let rate = value(summary[summary.len() - 1], "Estimated bandwidth   : ", " MiB/s");
    assert!((rate * microseconds / 1e6 - 1.0).abs() < 0.001, "1 MiB, in true MiB/s");

    let mut rows = ended.stdout.lines();
    let header = "#     size;     disk_lat;      disk_bw;      mem_lat;       mem_bw;      cum_lat;       cum_bw;";
    assert_eq!((rows.next(), rows.clone().count()), (Some(header), 8));
    for row in rows {
        let fields: Vec<f64> =
            row.split_terminator(';').map(|field| field.trim().parse().unwrap()).collect();
        assert_eq!((fields[0], row.len()), (131072.0, header.len()));
        assert!(
            fields[1] > 0.0
                && fields[1] <= fields[5]
                && fields[3] <= fields[5]
                && fields[5] <= microseconds,
            "{row}"
        );
        assert!((fields[1] * fields[2] / fields[0] - 1.0).abs() < 0.01, "{row}");
    }
}

fn the_json_object_adds_up(gpu: &str) {
    let report = verified(&format!(
        "{gpu} --ctrl=emu-gpu:mdts=8K --threads=50 --chunks=6 --pages=5 --stats"
    ));
    let initiator = if gpu == "--gpu=cpu" { "cpu" } else { "gpu" };
    for (key, value) in [
        ("drive", "emu-gpu"),
        ("initiator", initiator),
        ("path", "direct"),
        ("doorbell", "memory"),
        ("engine", "kernel"),
    ] {
        assert_eq!(report[key], value);
    }
    assert_eq!(
        (&report["schema"], &report["commands"], &report["bytes"]),
        (&1.into(), &900.into(), &6_144_000.into())
    );
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!((number("iops") * number("seconds") / 900.0 - 1.0).abs() < 1e-6);
    assert!((number("bytes_per_second") * number("seconds") / number("bytes") - 1.0).abs() < 1e-6);
    let latency =
        ["p50", "p99", "p999", "max"].map(|key| report["latency_ns"][key].as_f64().unwrap());
    assert!(
        latency[0] > 0.0 && latency.is_sorted() && latency[3] <= number("seconds") * 1e9,
        "{report}"
    );
    assert_eq!(report["machine"]["gpu"].is_null(), initiator == "cpu");
    assert!(report["warnings"].to_string().contains("not a drive"));
}

/// A busy machine can only make things slower, so only that side is asserted.
fn injected_timing_shows(gpu: &str) {
    for drive in ["emu", "emu-gpu"] {
        let latency = &verified(&format!(
            "{gpu} --ctrl={drive}:latency=2ms,tail=30ms@0.05 -t 64 -n 8"
        ))["latency_ns"];
        assert!(latency["p50"].as_u64().unwrap() >= 1_980_000, "{drive}: {latency}");
        assert!(latency["p99"].as_u64().unwrap() >= 29_700_000, "{drive}: {latency}");
        let capped = verified(&format!("{gpu} --ctrl={drive}:iops=5000 -t 128 -n 8"));
        assert!(capped["iops"].as_f64().unwrap() <= 5050.0, "{drive}: {capped}");
    }
}

fn heads_count_as_heads(gpu: &str) {
    let flags = format!("{gpu} --ctrl=emu-gpu:data=head -t 64 -n 4");
    let report = verified(&flags);
    assert_eq!((&report["commands"], &report["bytes"]), (&256.into(), &(256 * 16).into()));
    assert!(report["warnings"].to_string().contains("each command moved 16 bytes"));
    run(&format!("{flags} --stats")).failed(2, "no whole blocks");
    run(&format!("{} --verify", flags.replace("head", "head,lose=9")))
        .failed(1, "not the test pattern");
}

#[test]
fn help_is_a_success() {
    let help = run("--help").succeeded().stdout;
    assert!(help.contains("--double-buffer") && !help.contains("fdid"));
}
