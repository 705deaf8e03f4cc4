//! Compiles the kernels for the host build.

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
        .files(
            ["reader", "in_order", "lock_step", "overlap"]
                .map(|name| format!("src/kernels/{name}.cu")),
        )
        .files(
            ["spans", "items", "plain", "miss", "search", "search_plain"]
                .map(|name| format!("src/arrays/{name}.cu")),
        )
        .compile("nvm_load_kernels");
    println!("cargo:rerun-if-changed={include}");
    println!("cargo:rerun-if-changed=src/kernels");
    println!("cargo:rerun-if-changed=src/arrays");
    println!("cargo:rerun-if-changed=../examples/bfs/search.cuh");
}
