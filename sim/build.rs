//! Compiles emu-gpu's kernel and the library's own for the CPU simulator.

fn main() {
    let source = std::env::var("DEP_NVM_SOURCE").expect("nvm-gpu's build script names its sources");
    let [queue, array, gather] =
        ["queue", "engine/array", "engine/batch"].map(|module| format!("{source}/{module}"));
    nvm_gpu_sim_build::compile(&[queue, array, gather, "src/emu_gpu".into()]);
}
