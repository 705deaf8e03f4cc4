//! What the tools leave behind, and what they print when an output fails.

use std::{fs, thread, time::Duration};

use tempfile::TempDir;

use crate::run::{Ended, finish, shell, signal, start, watch};

const BENCHMARKS: [&str; 2] = ["nvm-cuda-bench --gpu=cpu --chunks=1", "nvm-latency-bench -i1"];

fn directory() -> TempDir {
    TempDir::new_in("/var/tmp").unwrap()
}

fn run(directory: &TempDir, script: &str) -> Ended {
    finish(&mut shell(directory.path(), script))
}

fn names(directory: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Signals a copy that would never end, once it has written something.
fn stop_copy(directory: &TempDir, before: &str, signals: &[i32]) -> Ended {
    let script = format!("{before} exec nvm-ctl read --ctrl=emu:iops=100 --output=out");
    let child = start(&mut shell(directory.path(), &script));
    let has_written = || {
        let files = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
        let mut files = files.map(|file| file.path());
        files.any(|file| {
            file.read_link().is_ok_and(|name| name.starts_with(directory))
                && file.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
        })
    };
    while !has_written() {
        thread::sleep(Duration::from_millis(10));
    }
    for &number in signals {
        signal(&child, number);
        thread::sleep(Duration::from_millis(200));
    }
    watch(child, script, |_| {})
}

#[test]
fn a_signal_ends_in_a_message_and_leaves_the_old_file() {
    for (before, signals, message) in [
        ("", &[libc::SIGINT][..], "interrupted\n"),
        ("", &[libc::SIGHUP], "interrupted (SIGHUP)"),
        ("", &[libc::SIGUSR1], "interrupted (SIGUSR1)"),
        ("trap '' HUP;", &[libc::SIGHUP, libc::SIGTERM], "interrupted (SIGTERM)"),
        ("", &[libc::SIGKILL], ""),
    ] {
        let directory = directory();
        fs::write(directory.path().join("out"), "old").unwrap();
        let ended = stop_copy(&directory, before, signals);
        if !message.is_empty() {
            ended.failed(1, message);
        }
        assert_eq!(names(&directory), ["out"]);
        assert_eq!(fs::read(directory.path().join("out")).unwrap(), b"old");
    }
}

#[test]
fn a_resource_limit_ends_in_a_message() {
    let directory = directory();
    for tool in ["nvm-ctl read -c emu --length=1M", BENCHMARKS[0], BENCHMARKS[1]] {
        run(&directory, &format!("ulimit -f 8; {tool} --output=out"))
            .failed(1, "File too large\nhelp: raise `ulimit -f`");
    }
    run(&directory, "ulimit -t 3; nvm-ctl verify -c emu").failed(1, "raise `ulimit -t`");
    assert!(names(&directory).is_empty());
}

#[test]
fn no_output_may_be_another() {
    let directory = directory();
    run(&directory, "echo old >old; ln -s old link; ln -s . here").succeeded();
    for tool in BENCHMARKS {
        for flags in [
            "--output=new --csv=new",
            "--hdr=new --report=here/new",
            "--output=old --csv=link",
            "--output=/dev/stdout --json",
        ] {
            run(&directory, &format!("{tool} {flags}")).failed(1, "is another output too");
        }
        run(&directory, &format!("{tool} --csv=/dev/null --output=/dev/null")).succeeded();
        let logged = format!("{tool} --csv=log 2>log; code=$?; cat log >&2; rm log; exit $code");
        run(&directory, &logged).failed(1, "is where the messages go");
    }
    run(&directory, "nvm-latency-bench -i1 --stats=new --output=new").failed(1, "another output");
    run(&directory, "nvm-ctl read -c emu --length=1 --json -o /dev/stdout")
        .failed(1, "another output");
    assert_eq!(names(&directory).len(), 3);
    assert_eq!(fs::read(directory.path().join("old")).unwrap(), b"old\n");
}

#[test]
fn a_run_whose_output_fails_prints_no_rate() {
    let directory = directory();
    for tool in BENCHMARKS {
        for flags in [
            "--csv=/dev/full",
            "--report=/dev/full --stats",
            "--hdr=/dev/full --sweep=depth=1,2",
            "--json >/dev/full",
            "--stats >/dev/full",
        ] {
            let ended = run(&directory, &format!("{tool} {flags}")).failed(1, "No space left");
            assert!(!ended.stderr.contains("MB/s") && ended.stdout.is_empty(), "{}", ended.stderr);
        }
    }
}
