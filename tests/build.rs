//! Compiles the test kernels for the CPU simulator.

fn main() {
    nvm_gpu_sim_build::compile(&["src/script", "src/array"]);
}
