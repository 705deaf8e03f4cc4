//! Compiles the tools' kernels for the CPU simulator.

fn main() {
    nvm_gpu_sim_build::compile(&["src/cuda_bench", "src/ctl/doctor"]);
}
