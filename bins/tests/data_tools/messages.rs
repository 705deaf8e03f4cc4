//! What the tools say to someone at a terminal.

use std::fs;

use tempfile::TempDir;

use crate::run::{Ended, TestFile, finish, run, shell};

fn in_shell(script: &str) -> Ended {
    finish(&mut shell(TempDir::new_in("/var/tmp").unwrap().path(), script))
}

/// What a terminal is sent.
fn on_terminal(command: &str) -> String {
    in_shell(&format!("TERM=xterm script -qc '{command}' /dev/null")).stdout
}

#[test]
fn a_flag_of_bam_gets_its_equivalent() {
    let line = "nvm-cuda-bench --threads=64 --reqs=1 --pages=64 --queue_depth 1024 --random=true";
    let stderr = in_shell(line).failed(2, "\"From BaM\" in docs/migrating.md").stderr;
    let rows: Vec<Vec<_>> = stderr.lines().map(|it| it.split_whitespace().collect()).collect();
    for row in [["--reqs", "--chunks"], ["--queue_depth", "--depth"], ["--random=true", "--random"]]
    {
        assert!(rows.contains(&row.into()), "{stderr}");
    }
    in_shell("nvm-latency-bench --num_queues=2").failed(2, "--queues");
    let stderr = in_shell("nvm-cuda-bench --pages=1 --thraeds=1").failed(2, "--threads").stderr;
    assert!(!stderr.contains("BaM"), "{stderr}");

    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/migrating.md");
    assert!(fs::read_to_string(page).unwrap().contains("\n## From BaM\n"));
}

#[test]
fn data_that_was_never_written_and_a_missing_node_get_help() {
    let (drive, input) = (TestFile::zeros(1 << 20), TestFile::random(4096));
    let help = "help: if the file was never put on the drive, `nvm-ctl write`";
    run(&format!("verify -c {drive} -i {input}")).failed(1, help);
    in_shell(&format!("nvm-latency-bench --ctrl={drive} --input={input} --verify -i1"))
        .failed(1, help);
    run(&format!("verify -c {drive}")).failed(1, "`nvm-ctl fill`");
    run("identify -c /dev/nvmeXnY").failed(1, "No such file or directory\nhelp: `nvm-ctl list`");
}

#[test]
fn control_characters_in_a_name_reach_no_terminal() {
    for command in [
        "nvm-ctl identify -c \"$name.missing\"",
        "nvm-ctl identify \"--$name\"",
        "nvm-ctl read -c \"$name\" -o copy",
        "nvm-ctl stripe -c \"$name\" -c other -o \"$name.list\"",
        "nvm-cuda-bench --gpu=cpu --chunks=1 -c \"$name\" --json",
        "nvm-latency-bench -i1 -d \"$name\" --info --stats",
    ] {
        let name = r"name=$'a\e]0;b\a\r\xc2\x9b2J'";
        let Ended { stdout, stderr, .. } =
            in_shell(&format!("{name}; truncate -s 1M \"$name\" other; {command}"));
        let said = stdout + &stderr;
        assert!(!said.contains(|it: char| it.is_control() && it != '\n'), "{command}: {said:?}");
        assert!(said.contains(r"\u009b2J"), "{command}: {said}");
    }
}

#[test]
fn a_long_wait_shows_what_it_is_for() {
    for (command, what) in [
        ("nvm-ctl read -c emu:late=1@2s --length=4K -o copy", "reading"),
        ("nvm-ctl fill -c emu:late=2@2s --length=4K", "flushing"),
        ("nvm-cuda-bench --gpu=cpu --chunks=1 -c emu:late=1@2s", "making queues"),
        ("mkfifo pipe; (sleep 2; cat pipe) & nvm-latency-bench -i1 --csv=pipe", "opening pipe"),
    ] {
        let shown = on_terminal(command);
        assert!(shown.matches(what).count() > 2, "{command}: {shown:?}");
    }
    let stderr = run("fill -c emu:late=2@1s --length=4K").succeeded().stderr;
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
}

#[test]
fn a_signal_that_must_wait_says_for_what() {
    let stderr =
        in_shell("timeout --foreground 3 nvm-ctl fill -c emu:late=2@6s --length=4K").stderr;
    assert!(stderr.contains("SIGTERM has come, but \"flushing\" must end first"), "{stderr}");
}
