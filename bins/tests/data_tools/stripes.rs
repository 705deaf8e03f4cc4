//! Stripes in all three tools, and their manifests.

use std::{fs, os::unix::fs::FileExt, path::PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{Ended, command_of, finish};

on_simulator_and_gpu![a_kernel_benchmarks_a_stripe, the_cpu_benchmarks_a_stripe];

const ABC: &str = "-c a -c b -c c";

/// A directory with the members `a`, `b` and `c`, of 1 MiB of zeros each, and `data`.
struct Shelf(TempDir, Vec<u8>);

impl Shelf {
    fn new() -> Self {
        let mut data = vec![0; 1_000_003];
        fastrand::Rng::with_seed(1).fill(&mut data);
        let shelf = Self(tempfile::tempdir_in("/var/tmp").unwrap(), data);
        ["a", "b", "c"]
            .iter()
            .for_each(|name| fs::write(shelf.path(name), vec![0; 1 << 20]).unwrap());
        fs::write(shelf.path("data"), &shelf.1).unwrap();
        shelf
    }

    /// With `data` on the stripe of the manifest `list`.
    fn with_manifest() -> Self {
        let shelf = Self::new();
        let made = shelf.ctl(&format!("stripe {ABC} --unit=8K -o list --json")).report();
        assert_eq!((&made["size"], &made["members"]), (&json!(3 << 20), &json!(["a", "b", "c"])));
        shelf.ctl("write -c stripe:list -i data").succeeded();
        shelf
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn run(&self, tool: &str, arguments: &str) -> Ended {
        finish(command_of(tool, arguments).current_dir(&self.0))
    }

    fn ctl(&self, arguments: &str) -> Ended {
        self.run("nvm-ctl", arguments)
    }
}

fn of_members(report: &Value, key: &str) -> Vec<u64> {
    report["members"].as_array().unwrap().iter().map(|one| one[key].as_u64().unwrap()).collect()
}

#[test]
fn a_list_gives_each_drive_128_kib_in_turn() {
    let shelf = Shelf::new();
    let wrote = shelf.ctl(&format!("write {ABC} -i data --json")).report();
    assert_eq!(of_members(&wrote, "bytes"), [393_216, 344_643, 262_144]);
    assert!(wrote["members"][2]["bytes_per_second"].as_f64().unwrap() > 0.0);
    let members = ["a", "b", "c"].map(|name| shelf.bytes(name));
    for (number, unit) in shelf.1.chunks(128 << 10).enumerate() {
        assert!(members[number % 3][number / 3 * (128 << 10)..].starts_with(unit), "unit {number}");
    }
    shelf.ctl(&format!("read {ABC} --length=1000003 -o copy")).succeeded();
    assert!(shelf.bytes("copy") == shelf.1);
    shelf.ctl("verify -c a -c c -c b -i data").failed(1, "differs from data at byte 131072");
}

#[test]
fn what_a_member_held_before_is_protected() {
    let shelf = Shelf::new();
    shelf.ctl("fill -c b").succeeded();
    shelf.ctl(&format!("fill {ABC}")).succeeded();
    shelf.ctl(&format!("fill {ABC}")).succeeded();
    shelf.ctl(&format!("verify {ABC}")).succeeded();
    // A signature at a member's end, past the last unit that the stripe has of it.
    let member = fs::OpenOptions::new().write(true).open(shelf.path("c")).unwrap();
    member.write_all_at(b"signature", (1 << 20) + 4096).unwrap();
    shelf.ctl(&format!("fill {ABC}")).failed(1, "c holds data: block 2056");
    shelf.ctl(&format!("write {ABC} -i b --force")).failed(1, "is the input");
}

#[test]
fn swapped_members_are_put_right_and_a_copy_opens() {
    let shelf = Shelf::with_manifest();
    assert!(shelf.bytes("b").starts_with(&shelf.1[8192..16384]));
    let copy = Shelf::new();
    for name in ["c", "b", "a", "list"] {
        fs::copy(shelf.path(name), copy.path(name)).unwrap();
    }
    for (from, to) in [("a", "spare"), ("c", "a"), ("spare", "c")] {
        fs::rename(shelf.path(from), shelf.path(to)).unwrap();
    }
    shelf.ctl("verify -c stripe:list -i data").succeeded();
    fs::remove_file(shelf.path("b")).unwrap();
    shelf.ctl("verify -c stripe:list -i data").failed(1, "/b: No such file");
    shelf.ctl(&format!("verify -c stripe:{} -i data", copy.path("list").display())).succeeded();
}

#[test]
fn a_member_that_was_replaced_is_refused() {
    for source in ["c", "blank", "b"] {
        let shelf = Shelf::with_manifest();
        fs::write(shelf.path("blank"), vec![0; 1 << 20]).unwrap();
        fs::copy(shelf.path(source), shelf.path("new")).unwrap();
        fs::rename(shelf.path("new"), shelf.path("b")).unwrap();
        shelf
            .ctl("read -c stripe:list -o out")
            .failed(1, "/b is not the file that the stripe was made with");
        if source == "b" {
            let mut manifest: Value = serde_json::from_slice(&shelf.bytes("list")).unwrap();
            manifest["members"][1].as_object_mut().unwrap().remove("serial");
            fs::write(shelf.path("list"), manifest.to_string()).unwrap();
            shelf.ctl("verify -c stripe:list -i data").succeeded();
        }
    }
}

/// This text is what users have stored, so it must always open.
#[test]
fn a_manifest_of_version_1_opens_and_a_damaged_one_is_refused() {
    const MEMBERS: &str =
        r#"{"type":"file","path":"a"},{"type":"file","path":"b"},{"type":"file","path":"c"}"#;
    const DRIVE: &str = r#"{"type":"nvme","model":"M","serial":"S1","namespace":1}"#;
    let shelf = Shelf::with_manifest();
    let text = format!(r#"{{"version":1,"unit":8192,"size":3145728,"members":[{MEMBERS}]}}"#);
    let verify = |text: &str| {
        fs::write(shelf.path("other"), text).unwrap();
        shelf.ctl("verify -c stripe:other -i data")
    };
    verify(&text).succeeded();
    for (from, to, message) in [
        (r#""version":1"#, r#""version":2,"mirror":true"#, "of version 2"),
        (r#""version":1"#, r#""version":1,"mirror":true"#, "unknown field `mirror`"),
        ("8192", "8191", "a power of two"),
        ("8192", "0", "a power of two"),
        ("3145728", "3145729", "not whole rows"),
        ("3145728", "6291456", "each member needs 2097152"),
        (r#""c""#, r#""./a""#, "is repeated"),
        (MEMBERS, "", "2 to 32 members, not 0"),
        (MEMBERS, &format!("{DRIVE},{DRIVE}"), "is repeated"),
        ("]}", "", "is no stripe's manifest"),
    ] {
        verify(&text.replace(from, to)).failed(1, message);
    }
}

#[test]
fn bad_stripes_are_refused_and_nothing_is_lost() {
    let shelf = Shelf::with_manifest();
    fs::hard_link(shelf.path("a"), shelf.path("link")).unwrap();
    fs::write(shelf.path("small"), [0; 4096]).unwrap();
    let all = || ["a", "b", "c", "list"].map(|name| shelf.bytes(name));
    let before = all();
    for (job, code, message) in [
        ("fill -c a -c link --force", 1, "a and link are the same"),
        ("fill -c a -c small --force", 1, "cannot stripe small: it has 4096 bytes"),
        ("verify -c emu -c emu:block=4K", 1, "blocks of 4096 bytes, and emu#0 of 512"),
        (&format!("verify{}", " -c emu".repeat(33)), 2, "2 to 32 members, not 33"),
        ("verify -c stripe:", 2, "needs a manifest"),
        ("verify -c stripe:none", 1, "cannot read the manifest none"),
        ("verify -c stripe:data", 1, "data is no stripe's manifest"),
        ("verify -c stripe:list --ns=2", 2, "names its own namespaces"),
        ("read -c stripe:list -o list", 1, "is the input"),
        ("read -c stripe:list -o b", 1, "is the input"),
        ("verify -c stripe:list -c a", 2, "cannot be a member of another"),
        ("identify -c a -c b", 2, "this needs one"),
        ("doctor --ctrl=stripe:list", 2, "this needs one"),
        ("stripe -c a -o new", 2, "2 to 32 members, not 1"),
        ("stripe -c a -c b --unit=3000 -o new", 2, "a power of two"),
        ("stripe -c emu -c emu -o new", 1, "no serial number"),
        ("stripe -c b -c a -o list", 1, "--force"),
        ("stripe -c b -c a -o a --force", 1, "is the input"),
    ] {
        shelf.ctl(job).failed(code, message);
    }
    assert!(all() == before && !shelf.path("new").exists());
}

fn a_kernel_benchmarks_a_stripe(gpu: &str) {
    let shelf = Shelf::with_manifest();
    let bench = |more: &str| shelf.run("nvm-cuda-bench", &format!("{gpu} --verify --json {more}"));
    let report =
        bench("-c stripe:list --threads=32 --io-size=12K --chunks=8 --output=copy").report();
    assert_eq!(of_members(&report, "commands"), [128, 256, 128]);
    assert!(report["commands"] == 512 && shelf.bytes("copy").starts_with(&shelf.1));
    for kind in ["emu", "emu-gpu"] {
        let load = "--threads=64 --chunks=6 --inflight=2 --random --rw=mixed";
        let ended = bench(&format!("-c {kind} -c {kind}:reorder=1 {load}"));
        assert!(ended.stderr.contains(&format!("\n  {kind}#1 ")), "{}", ended.stderr);
        let report = ended.report();
        assert_eq!(of_members(&report, "commands").iter().sum::<u64>(), 384);
    }
    bench("-c emu -c emu:corrupt-lba=1 --threads=64").failed(1, "block 257, from its byte 96");
}

fn the_cpu_benchmarks_a_stripe(gpu: &str) {
    let shelf = Shelf::with_manifest();
    let bench = |more: &str| shelf.run("nvm-latency-bench", &format!("--verify --json {more}"));
    let report = bench("-d stripe:list --blocks=1536 --iterations=2 --bw --output=copy").report();
    assert!(shelf.bytes("copy") == shelf.1[..1536 * 512]);
    assert_eq!(of_members(&report, "commands"), [128; 3]);
    // Every other command straddles two units, and so is two for the drives.
    let queues = "--queue=no=1,cmds=3,prps=16 --queue=no=2,cmds=3,prps=16";
    let load = format!("{gpu} {queues} --offset=8 --blocks=2048 --iterations=1 --write");
    let report = bench(&format!("-d emu -d emu:reorder=1 {load}")).report();
    assert_eq!((of_members(&report, "commands"), &report["commands"]), (vec![12, 12], &json!(16)));
    let lost = "--duration=60s --bw --queue=no=1,cmds=4,prps=1 --timeout=200ms";
    bench(&format!("-d emu -d emu:drop=9 {lost}")).failed(1, "of emu#1: no completion within");
}
