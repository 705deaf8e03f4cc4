//! `identify`, `smart` and `errors`. The guests compare them with nvme-cli.

use serde_json::json;

use crate::run::{TestFile, run};

#[test]
fn identify_has_libnvms_labels() {
    let stdout =
        run("identify -c emu:size=8M,block=4K,mdts=64K,mqes=128,queues=5").succeeded().stdout;
    for line in [
        "Controller page size    : 4096",
        "Max queue entries       : 128",
        "Max data transfer size  : 65536",
        "Current number of SQs   : 5",
        "Namespace identifier    : 1",
        "Logical block size      : 4096 bytes",
        "Namespace size          : 2048 blocks (8 MiB)",
    ] {
        assert!(stdout.lines().any(|found| found == line), "{line}\n{stdout}");
    }
    assert!(run("identify -c emu:mdts=0").succeeded().stdout.contains("size  : no limit"));
    run("identify -c emu --ns=2").failed(1, "the active namespaces are: 1");
}

#[test]
fn a_file_is_a_namespace_of_whole_blocks() {
    let file = TestFile::zeros(1025);
    let object = run(&format!("identify -c {file} --json")).report();
    let namespace = &object["namespaces"][0];
    assert_eq!((&object["schema"], &object["drive"]), (&1.into(), &"file".into()));
    assert_eq!(
        (&namespace["nsze"], &namespace["lbafs"]),
        (&3.into(), &json!([{ "ms": 0, "ds": 9, "rp": 0 }]))
    );
}

#[test]
fn the_software_controller_claims_no_history() {
    assert!(run("smart -c emu").succeeded().stdout.contains("no sensors or history"));
    assert_eq!(run("smart -c emu --json").report()["smart"]["temperature"], 0);
    assert_eq!(run("errors -c emu").succeeded().stdout, "emu has logged no error.\n");
    assert_eq!(run("errors -c emu --json").report()["errors"], json!([]));
}
