//! Compiles the library's kernels for the host build, and tells dependants where the headers are.

use std::{env, path::Path};

fn main() {
    let root = env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    let include = Path::new(&root).join("include");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .link_lib_modifier("+whole-archive")
        .std("c++17")
        .flags(["-xc++", "-fno-exceptions", "-fno-strict-aliasing"])
        .include(&include)
        .files(["src/gpu/probe.cu", "src/gpu/legs.cu", "src/gpu/emu/controller.cu"])
        .files(["src/storage/gather/kernel.cu", "src/storage/gather/cached.cu"])
        .file("src/storage/array/keeper.cu")
        .compile("nvm_kernels");
    println!("cargo:include={}", include.display());
    println!("cargo:rerun-if-changed=include");
    println!("cargo:rerun-if-changed=src/gpu");
    println!("cargo:rerun-if-changed=src/storage/gather");
    println!("cargo:rerun-if-changed=src/storage/array/keeper.cu");
    println!("cargo:rerun-if-changed=src/storage/array/keeper.h");
}
