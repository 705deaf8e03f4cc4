//! libnvm's flags, modes, progress lines, tables and stats file.

use std::fs;

use crate::run::{TestFile, run, verified};

fn described(arguments: &str) -> Vec<String> {
    let stderr = run(&format!("{arguments} --info")).succeeded().stderr;
    stderr.lines().filter(|line| line.starts_with("- ")).map(String::from).collect()
}

/// The fields of each row of a stats file, less the comments.
fn rows(stats: &str) -> Vec<Vec<&str>> {
    let rows = stats.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_terminator(';').map(str::trim).collect()).collect()
}

#[test]
fn with_no_drive_it_verifies_emu() {
    let report = run("--json -i 4").report();
    assert_eq!((&report["drive"], &report["initiator"]), (&"emu".into(), &"cpu".into()));
    assert_eq!((&report["verified"], &report["commands"]), (&true.into(), &1024.into()));
    assert!(report["warnings"].to_string().contains("not a drive"));
}

#[test]
fn help_is_a_success() {
    let help = run("--help").succeeded().stdout;
    assert!(help.contains("--bandwidth") && !help.contains("--rpc"));
}

#[test]
fn queue_128_reads_two_blocks() {
    let flags = "--blocks=2 --queue=no=128,location=local --bw";
    let stderr = run(&format!("--ctrl=emu {flags} --info")).succeeded().stderr;
    assert!(stderr.ends_with("\nOK!\n"), "{stderr}");
    assert!(stderr.contains("Queue #128 read percentiles (1000 samples)"), "{stderr}");
    assert!(stderr.contains("- BUFFER location=ram size=4096 "), "{stderr}");
    run(&format!("--ctrl=emu:queues=64 {flags}"))
        .failed(1, "there is no queue 128: emu has 64 queue pairs");
}

#[test]
fn aliases_and_short_flags_agree() {
    let stats = |flags: &str| {
        let stdout = run(flags).succeeded().stdout;
        stdout.lines().filter(|line| line.starts_with("###")).collect::<Vec<_>>().join("\n")
    };
    let expected = stats(
        "--ctrl=emu --namespace=1 --queue=no=3,cmds=4,prps=2 --count=64 --blocks --offset=16 \
         --bandwidth --random --shared --iterations=2 --repeat=3 --write --verify --info --stats",
    );
    assert_eq!(
        expected,
        "### queue[3]: no=3; cmds=4; prps=2; transfer-size=8192; remote=false; memory=ram;\n\
         ### transfer[3]: queue=3; pattern=random; buffer=ram; buffer-prps=8; prp-offset=0; \
         block-count=64; block-offset=16; cmds=12;\n\
         ### benchmark: ctrl='emu'; block-size=512; prp-size=4096; type=bandwidth; write=true; \
         verified=true; parallel=true; shared=true; random=true; repeat=3; iterations=2"
    );
    for flags in [
        "-d emu -n 1 -q id=3,d=4,p=2 -b 0x40 -o 020 -BrPwvt -i2 -I 3 -S",
        "--disk emu --ns 1 --queue number=3,depth=4,pages=2,loc=ram --size 64 --blks --offs 16 --bw \
         --rand --sha --outer 2 --inner 3 --wr --veri --info --statistics",
        "--dev=emu -q no=3,c=4,chunk=2,h=host --prps=8 --off=2 -BrPwvt --loops=2 -I3 --stats",
        "--dev=emu -q no=3,commands=4,size=8K --cmds=4 -o 1 -BrPwvt -i 2 -I 3 --stats",
    ] {
        assert_eq!(stats(flags), expected, "{flags}");
    }
}

#[test]
fn the_last_unit_and_the_last_count_win() {
    for (flags, start, blocks) in [
        ("--count=10 --offset=3", 3, 10),
        ("--pages --count=10 --offset=3", 24, 80),
        ("--bytes=1025 --offset=1K", 2, 3),
        ("--commands=5 --offset=1", 16, 80),
        ("--pages=2 --blocks", 0, 2),
        ("--blocks=7 --pages=2 --blocks=9", 0, 9),
        ("--pages=2 --count=5", 0, 40),
        ("--count=5 --pages=2", 0, 16),
    ] {
        let lines = described(&format!("-q no=1,prps=2 -i 1 {flags}"));
        let expected = format!("block-start={start} block-count={blocks} ");
        assert!(lines[3].contains(&expected), "{flags}: {}", lines[3]);
    }
}

#[test]
fn queues_share_the_range_or_each_take_it_all() {
    let queues = "-q no=9,prps=1 -q no=2,cmds=3,prps=2 -q no=5 --blocks=100 --offset=8 -i 2";
    let lines = described(queues);
    assert_eq!(lines[0], "- QUEUE no=02 location=host cmds=3 prps=2");
    assert_eq!(lines[1], "- QUEUE no=05 location=host cmds=63 prps=256");
    assert_eq!(lines[3], "- CTRL fdid=0 namespace=1 total-blocks=100 total-prps=13");
    let shares = ["8 block-count=32", "40 block-count=32", "72 block-count=36"];
    for (line, share) in lines[5..].iter().zip(shares) {
        assert!(line.contains(&format!("block-start={share}")), "{line}");
    }
    for (flags, commands, blocks) in [
        ("", 2 + 1 + 5, 100),
        ("--repeat=2 --random=shuffle --bw --warmup=20ms", 2 * (2 + 4 + 5), 200),
        ("--parallel --warmup=20ms", 7 + 1 + 13, 300),
        ("--shared --bw", 7 + 1 + 13, 300),
    ] {
        let report = verified(&format!("{queues} {flags}"));
        assert_eq!(report["commands"], 2 * commands, "{flags}");
        assert_eq!(report["bytes"], 2 * blocks * 512, "{flags}");
    }
}

#[test]
fn progress_lines_and_tables() {
    let (input, output) = (TestFile::random(40960), TestFile::zeros(0));
    let flags =
        "-d emu -q no=1,cmds=2,prps=1 -q no=2,cmds=5,prps=1 --pages=10 -i 3 --write --verify";
    let stderr = run(&format!("{flags} --input={input} --output={output}")).succeeded().stderr;
    let mut lines = stderr.lines();
    let steps = [
        "Resetting controller",
        "Preparing queues",
        "Reading input file",
        "Preparing buffers and transfer lists",
        "Running latency benchmark (writing, sequential, 3 iterations)",
        "Running latency benchmark (reading, sequential, 3 iterations)",
        "Writing to output file",
        "Verifying buffers",
    ];
    steps.iter().for_each(|step| assert_eq!(lines.next().unwrap(), format!("{step}... DONE")));

    for rw in ["write", "read"] {
        lines.find(|&line| line == "Calculating percentiles...").unwrap();
        // A sample is a window, and five commands are three windows of two.
        for (whose, samples) in [("Queue #01", 9), ("Queue #02", 3), ("Aggregated", 3)] {
            assert_eq!(
                lines.next().unwrap(),
                format!("{whose} {rw} percentiles ({samples} samples)")
            );
            let head = "            bandwidth,       adj iops,    cmd latency,    prp latency";
            assert_eq!(lines.next().unwrap(), head);
            let mut above = vec![f64::MAX; 4];
            for label in "max 0.99 0.97 0.95 0.90 0.75 0.50 0.25 0.10 0.05 0.01 min".split(' ') {
                let row = lines.next().unwrap().strip_prefix(&format!("{label:>5}: ")).unwrap();
                let row: Vec<f64> =
                    row.split(',').map(|cell| cell.trim().parse().unwrap()).collect();
                assert!(row.iter().zip(&above).all(|(cell, above)| 0.0 < *cell && cell <= above));
                above = row;
            }
        }
        assert_eq!(lines.next(), Some("End percentiles"));
    }
    assert_eq!(lines.last(), Some("OK!"));
}

#[test]
fn the_stats_file_has_libnvms_columns_and_formulas() {
    let file = TestFile::zeros(0);
    run(&format!("-q no=1,prps=2 -q no=26,prps=2 --pages=8 --bw -w -i 2 --stats={file}"))
        .succeeded();
    let stats = fs::read_to_string(file.to_string()).unwrap();
    let head = "#queue; rd/wr; commands;         time;       blocks;         prps;         size;  \
        cmd-latency;  blk-latency;  prp-latency;    bandwidth;         iops; blks-per-sec; prps-per-sec;";
    assert_eq!(stats.lines().next(), Some(head));
    assert!(stats.lines().all(|line| line.split_whitespace().count() == 14), "{stats}");
    let rows = rows(&stats);
    let order: Vec<_> = rows.iter().step_by(2).map(|row| row[..3].join(" ")).collect();
    let expected =
        ["1 write 2", "1 read 2", "1a write 2", "1a read 2", "aggr write 4", "aggr read 4"];
    assert_eq!(order, expected);
    for row in &rows {
        let row: Vec<f64> = row[2..].iter().map(|cell| cell.parse().unwrap()).collect();
        let (commands, time) = (row[0], row[1]);
        let (blocks, pages, bytes) = (16.0 * commands, 2.0 * commands, 8192.0 * commands);
        let latencies = [commands, blocks, pages].map(|count| time / count);
        let rates = [commands, blocks, pages].map(|count| 1e6 * count / time);
        let expected = [&[blocks, pages, bytes][..], &latencies, &[bytes / time], &rates].concat();
        assert_eq!(row.len(), 12);
        assert!(row[2..].iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.002), "{row:?}");
    }
}

#[test]
fn table_rows_are_the_samples_of_that_rank() {
    let ended = run("-d emu:reorder=1 --pages=1 -i 20 --stats").succeeded();
    let mut times: Vec<f64> =
        rows(&ended.stdout).iter().map(|row| row[3].parse().unwrap()).collect();
    times.sort_by(f64::total_cmp);
    for (label, rank) in [("max", 20), ("0.99", 20), ("0.90", 18), ("0.50", 10), ("0.01", 1)] {
        let row = ended.stderr.lines().find(|line| line.trim_start().starts_with(label)).unwrap();
        let latency: f64 = row.split(',').nth(2).unwrap().trim().parse().unwrap();
        assert!((latency / times[rank - 1] - 1.0).abs() < 0.002, "{row} of {times:?}");
    }
}
