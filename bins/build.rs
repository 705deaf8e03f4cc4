//! Compiles the benchmark's kernel for the host build.

use std::env;

fn main() {
    let include = env::var("DEP_NVM_INCLUDE").expect("nvm-gpu's build script names its headers");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .link_lib_modifier("+whole-archive")
        .std("c++17")
        .flags(["-xc++", "-fno-exceptions", "-fno-strict-aliasing"])
        .include(&include)
        .file("src/cuda_bench/bench.cu")
        .compile("nvm_bench_kernel");
    println!("cargo:rerun-if-changed={include}");
    println!("cargo:rerun-if-changed=src/cuda_bench");
}
