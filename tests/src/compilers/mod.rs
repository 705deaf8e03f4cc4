//! Every kernel compiles with NVRTC and nvcc, for the oldest and newest GPUs that each supports.
//! `scripts/test.sh` installs the compilers.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use nvm_gpu::internals::{
    cuda::{Nvrtc, Program},
    engine::{
        GATHER, IN_PLACE, LIST_READS, LIST_WRITES, PLAN_RANGES, ROW_CACHE, ROW_COPY, SCATTER,
        SLOT_CACHE, SORT, SWEEP,
    },
    queue::{GpuQueues, PROBE},
};
use nvm_gpu_sim::emu_gpu::CONTROLLER;

use crate::script;

mod gpu;

/// The kernels that use the device header, as `(program, source file)`.
pub const USERS: [(Program, &str); 4] = [
    (PROBE, "src/queue/probe.cu"),
    (nvm_gpu_tools::cuda_bench::KERNEL, "bins/src/cuda_bench/bench.cu"),
    (script::KERNEL, "tests/src/script/script.cu"),
    (nvm_gpu_bench::kernels::READER, "bench/src/kernels/reader.cu"),
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn tool(path: &str) -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let path = cache.join("nvm-gpu-test").join(path);
    assert!(path.exists(), "{} is missing: scripts/test.sh installs it", path.display());
    path
}

pub fn newest_nvrtc() -> Nvrtc {
    Nvrtc::load(&tool("cuda-13.0/nvidia/cu13/lib/libnvrtc.so.13")).unwrap()
}

/// Kernels with their macros, and the GPU to compile them for: all for `target`, and the benchmark's for
/// the oldest and newest that the compiler supports too.
fn builds(
    supported: &[u32],
    target: u32,
) -> Vec<(Program, &'static str, &'static [&'static str], u32)> {
    let oldest = supported.iter().copied().filter(|&number| number >= 70).min().unwrap();
    let mut targets = vec![oldest, 80, 90, *supported.iter().max().unwrap()];
    targets.dedup();
    let kernels = USERS.into_iter().chain([
        (nvm_gpu_bench::kernels::BLOCK_READER, "bench/src/kernels/block_reader.cu"),
        (CONTROLLER, "sim/src/emu_gpu/controller.cu"),
        (nvm_gpu_tools::ctl::doctor::p2p::RING, "bins/src/ctl/doctor/ring.cu"),
        (nvm_gpu_tools::ctl::doctor::load::SOAK, "bins/src/ctl/doctor/soak.cu"),
        (script::command::SENDER, "tests/src/script/command.cu"),
        (GATHER, "src/engine/batch/commands.cu"),
        (IN_PLACE, "src/engine/batch/in_place.cu"),
        (LIST_READS, "src/engine/batch/list_reads.cu"),
        (LIST_WRITES, "src/engine/batch/list_writes.cu"),
        (SORT, "src/engine/batch/sort.cu"),
        (PLAN_RANGES, "src/engine/batch/ranges.cu"),
        (SCATTER, "src/engine/batch/writes.cu"),
        (ROW_COPY, "src/engine/batch/row_copy.cu"),
        (ROW_CACHE, "src/engine/batch/row_cache.cu"),
        (SLOT_CACHE, "src/engine/batch/slot_cache.cu"),
    ]);
    let plain = kernels.map(|(program, file)| (program, file, &[][..], target));
    let direct =
        targets.iter().map(|&target| (USERS[1].0, USERS[1].1, &["NVM_DIRECT_ONLY"][..], target));
    let mapped = (USERS[3].0, USERS[3].1, &["NVM_DIRECT_ONLY", "NVM_MAPPED_ONLY"][..], 90);
    let staged = (USERS[0].0, USERS[0].1, GpuQueues::STAGED_DEFINES, target);
    plain.chain(direct).chain([mapped, staged]).collect()
}

fn compile_all(nvrtc: &Nvrtc, target: u32) {
    for (program, _, defines, target) in builds(nvrtc.architectures(), target) {
        let compiled =
            nvrtc.compile(&program, target, defines).unwrap_or_else(|error| panic!("{error}"));
        assert!(compiled.cubin.starts_with(b"\x7fELF") && compiled.ptx.contains(program.entry));
    }
}

#[test]
fn nvrtc_13() {
    let nvrtc = newest_nvrtc();
    compile_all(&nvrtc, *nvrtc.architectures().iter().max().unwrap());
}

#[test]
fn nvrtc_12_from_sm_70() {
    let nvrtc = Nvrtc::load(&tool("cuda-12.0/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")).unwrap();
    compile_all(&nvrtc, 70);
}

#[test]
fn nvcc_without_a_warning_or_a_spill() {
    let nvcc = || Command::new(tool("cuda-13.0/nvidia/cu13/bin/nvcc"));
    let listed = String::from_utf8(nvcc().arg("--list-gpu-code").output().unwrap().stdout).unwrap();
    let supported: Vec<_> =
        listed.lines().filter_map(|line| line.strip_prefix("sm_")?.parse().ok()).collect();
    let directory = tempfile::tempdir().unwrap();
    for (_, file, defines, target) in builds(&supported, 90) {
        let output = nvcc()
            .args([
                "-std=c++17",
                "-c",
                "-Werror=all-warnings",
                "-Xptxas=--warn-on-spills,--warning-as-error",
            ])
            .arg(format!("-gencode=arch=compute_{target},code=sm_{target}"))
            .args(defines.iter().map(|name| format!("-D{name}")))
            .arg("-I")
            .args([
                root().join("include"),
                root().join(file),
                "-o".into(),
                directory.path().join("kernel.o"),
            ])
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{file} for sm_{target}:\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

/// Counts the collectives of `masks.cu` whose machine code takes one lane's mask for that of all.
fn count_trusted_masks(defines: &[&str]) -> usize {
    let cubin = tempfile::Builder::new().suffix(".cubin").tempfile().unwrap();
    let mut nvcc = Command::new(tool("cuda-13.0/nvidia/cu13/bin/nvcc"));
    nvcc.args(["-std=c++17", "-cubin", "-arch=sm_90", "-Iinclude", "tests/src/compilers/masks.cu"]);
    assert!(
        nvcc.args(defines)
            .arg("-o")
            .arg(cubin.path())
            .current_dir(root())
            .status()
            .unwrap()
            .success()
    );
    let listing =
        Command::new(tool("nvdisasm/nvidia/cu13/bin/nvdisasm")).arg(cubin.path()).output().unwrap();
    // Where the lanes' masks are compared first, that result is the branch's predicate, as in `@!P1`.
    let lines = String::from_utf8(listing.stdout).unwrap();
    lines.lines().filter(|line| line.contains("BRA.DIV") && !line.contains('@')).count()
}

#[test]
fn the_assembler_never_takes_a_groups_mask_to_be_uniform() {
    // Each call's first mask is that of the active lanes, which is uniform.
    assert_eq!(count_trusted_masks(&[]), 2);
    assert_eq!(count_trusted_masks(&["-DPLAIN_MATCH"]), 4);
}

/// An array's kernels take seconds each, so each gets one compiler and one GPU.
#[test]
fn arrays_with_every_compiler() {
    let oldest = Nvrtc::load(&tool("cuda-12.0/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")).unwrap();
    let newest = newest_nvrtc();
    let last = *newest.architectures().iter().max().unwrap();
    for (nvrtc, program, target) in
        [(&oldest, nvm_gpu_bench::arrays::RANDOM, 70), (&newest, SWEEP, last)]
    {
        let compiled =
            nvrtc.compile(&program, target, &[]).unwrap_or_else(|error| panic!("{error}"));
        assert!(compiled.cubin.starts_with(b"\x7fELF") && compiled.ptx.contains(program.entry));
    }
    let directory = tempfile::tempdir().unwrap();
    let output = Command::new(tool("cuda-13.0/nvidia/cu13/bin/nvcc"))
        .args([
            "-std=c++17",
            "-c",
            "-arch=sm_90",
            "-DNVM_DIRECT_ONLY",
            "-Werror=all-warnings",
            "-I",
        ])
        .args([root().join("include"), root().join("examples/sum.cu"), "-o".into()])
        .arg(directory.path().join("sum.o"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The registers of a kernel for sm_90, which must not spill, and its bytes of local memory.
fn resources(source: &Path, flags: &[&str]) -> (u32, u32) {
    let directory = tempfile::tempdir().unwrap();
    let output = Command::new(tool("cuda-13.0/nvidia/cu13/bin/nvcc"))
        .args(["-std=c++17", "-cubin", "-arch=sm_90", "-Xptxas=-v"])
        .args(flags)
        .arg("-I")
        .args([root().join("include"), source.into(), "-o".into()])
        .arg(directory.path().join("kernel.cubin"))
        .output();
    let said = String::from_utf8(output.unwrap().stderr).unwrap();
    let number_before = |words: &str| -> u32 {
        let parts: Vec<_> = said.split(words).collect();
        let numbers = parts[..parts.len() - 1].iter().map(|part| part.rsplit(' ').next().unwrap());
        numbers.map(|number| number.parse().unwrap()).max().expect(&said)
    };
    assert_eq!(number_before(" bytes spill stores"), 0, "{said}");
    (number_before(" registers"), number_before(" bytes stack frame"))
}

/// The registers of a kernel that must use no local memory.
fn registers(source: &Path, flags: &[&str]) -> u32 {
    let (registers, local_bytes) = resources(source, flags);
    assert_eq!(local_bytes, 0);
    registers
}

#[test]
fn the_plain_read_kernel_has_at_most_40_registers() {
    let registers = registers(&root().join(USERS[3].1), &["-DNVM_DIRECT_ONLY"]);
    assert!(registers <= 40, "{registers}");
}

#[test]
fn the_readmes_kernel_has_at_most_56_registers_with_no_macro() {
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    let source = tempfile::Builder::new().suffix(".cu").tempfile().unwrap();
    fs::write(&source, readme.split("```cuda").nth(1).unwrap().split("```").next().unwrap())
        .unwrap();
    let registers = registers(source.path(), &[]);
    assert!(registers <= 56, "{registers}");
}

#[test]
fn an_error_in_a_kernel_comes_with_the_compilers_words() {
    let broken = Program { source: "int nonsense = undeclared;", ..PROBE };
    crate::rig::assert_fails(
        newest_nvrtc().compile(&broken, 90, &[]),
        "\"undeclared\" is undefined",
    );
}

#[test]
fn a_kernel_that_indexes_an_array_has_at_most_80_registers() {
    let (registers, _) = resources(&root().join("bench/src/arrays/items.cu"), &[]);
    assert!(registers <= 80, "{registers}");
}

#[test]
fn the_calls_do_not_take_the_place_of_libc_s() {
    let source = tempfile::Builder::new().suffix(".cu").tempfile().unwrap();
    let text = "#include <unistd.h>
        #include <nvm/device.cuh>
        using namespace nvm;
        long on_host(int file, void* to, nvm_u64 bytes) { return pread(file, to, bytes, bytes); }
        __global__ void kernel() {}";
    fs::write(&source, text).unwrap();
    assert!(registers(source.path(), &[]) > 0);
}
