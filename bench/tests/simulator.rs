//! The benchmark on the CPU simulator, where it tests its own code and measures nothing of worth.

use std::{fs, path::Path, process::Command, time::Duration};

use nvm_gpu_bench::{
    kernels::{BLOCK_READER, IN_ORDER, LOCK_STEP, OVERLAP, READER},
    load::{Bench, Shape},
    results::Results,
};
use nvm_gpu_sim::Simulator;

fn benchmark(arguments: &str) -> Vec<u8> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nvm-gpu-bench"));
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[test]
fn every_row_is_measured_and_has_a_place_in_the_page() {
    let json = benchmark("measure --gpu=cpu --duration=2ms --size=4M");
    let results: Results = serde_json::from_slice(&json).unwrap();
    assert!(results.queue.len() == 18 && results.file.len() >= 8 && results.plots.len() == 3);
    assert_eq!(results.array.len(), 12);
    for row in results.queue.iter().chain(&results.file).chain(&results.array) {
        assert!(row.ours.value() > 0.0 || row.what.starts_with("GPU memory"), "{row:?}");
    }

    let directory = tempfile::tempdir().unwrap();
    let [stored, page] = ["results.json", "page.md"].map(|name| directory.path().join(name));
    fs::write(&stored, json).unwrap();
    fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/performance.md"), &page).unwrap();
    let render = || {
        benchmark(&format!("render {} {}", stored.display(), page.display()));
        fs::read_to_string(&page).unwrap()
    };
    let text = render();
    assert!(text.contains(&results.machine) && text.contains(&results.queue[0].ours.to_string()));
    assert_eq!(render(), text);
    let only_arrays =
        Results { machine: results.machine, array: results.array, ..Results::default() };
    fs::write(&stored, serde_json::to_vec(&only_arrays).unwrap()).unwrap();
    assert_eq!(render(), text);
    assert_eq!(fs::read_dir(directory.path().join("page")).unwrap().count(), 3);
}

#[test]
fn every_kernel_notices_wrong_bytes_and_failed_commands() {
    let bench = Bench { device: Simulator::open(), duration: Duration::from_millis(1) };
    for program in [READER, BLOCK_READER, IN_ORDER, LOCK_STEP, OVERLAP] {
        for (fault, message) in [("lose=5", "had wrong bytes"), ("error-lba=1", "read error")] {
            let shape = Shape::reader(&format!("emu-gpu:size=8K,{fault}"), Some(1), 32, 512);
            let mut load = bench.open(&shape.by(program), &[]).unwrap();
            load.params.rounds = 1;
            let error = (0..20).find_map(|_| load.run().err()).unwrap();
            assert!(error.message().contains(message), "{}: {error}", program.entry);
        }
    }
}
