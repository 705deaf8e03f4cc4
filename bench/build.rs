//! Compiles the kernels for the CPU simulator.

fn main() {
    nvm_gpu_sim_build::compile(&["src/kernels", "src/arrays"]);
    println!("cargo:rerun-if-changed=../examples/bfs/search.cuh");
}
