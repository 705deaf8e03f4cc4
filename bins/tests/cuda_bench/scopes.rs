//! `--queue-scope`.

use crate::run::{TestFile, run, verified};

on_simulator_and_gpu![a_queue_for_each_block_moves_the_right_bytes];

fn a_queue_for_each_block_moves_the_right_bytes(gpu: &str) {
    let file = TestFile::zeros(6 << 20);
    for flags in [
        format!("--ctrl={file} --rw=write -t 70 -n 4 -p 3"),
        "--ctrl=emu-gpu:size=6M,mdts=8K --rw=mixed -t 200 --queues=2 --random --inflight=3 -n 6"
            .into(),
        "--ctrl=emu:size=6M --ctrl=emu:size=6M -t 100 --queues=1 -n 2 -p 9 --double-buffer".into(),
    ] {
        assert_eq!(verified(&format!("{gpu} {flags} --queue-scope=block"))["queue_scope"], "block");
    }
    let direct = if gpu == "--gpu=cpu" { "device" } else { "block" };
    for (flags, scope) in
        [("", direct), ("--path=staged", "device"), ("--queue-scope=device", "device")]
    {
        assert_eq!(verified(&format!("{gpu} --ctrl=emu-gpu -n 2 {flags}"))["queue_scope"], scope);
    }
}

#[test]
fn a_run_that_does_not_fit_its_blocks_is_refused() {
    let block = "--gpu=cpu --queue-scope=block --queues=2";
    run(&format!("{block} -t 2049")).failed(2, "2049 threads do not fit 2 blocks of 256");
    run(&format!("{block} --ctrl=emu:mqes=4096 --depth=1024"))
        .failed(2, "a depth of at most 1023, not 1024");
}
