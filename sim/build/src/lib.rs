//! The one recipe that compiles kernels as C++ for the CPU simulator.

use std::{env, fs, path::Path};

/// Compiles every `.cu` file in `directories`, and links it into the package, which must depend on
/// `nvm-gpu` and `nvm-gpu-sim`.
pub fn compile(directories: &[impl AsRef<Path>]) {
    let include = env::var("DEP_NVM_INCLUDE").expect("nvm-gpu's build script names its headers");
    let package = env::var("CARGO_PKG_NAME").expect("cargo sets CARGO_PKG_NAME");
    println!("cargo:rerun-if-changed={include}");
    let mut build = cc::Build::new();
    for directory in directories.iter().map(AsRef::as_ref) {
        println!("cargo:rerun-if-changed={}", directory.display());
        let paths = fs::read_dir(directory)
            .expect("a directory of kernels")
            .flatten()
            .map(|entry| entry.path());
        build.files(
            paths.filter(|path| path.extension().is_some_and(|extension| extension == "cu")),
        );
    }
    build
        .cpp(true)
        .cpp_link_stdlib(None)
        // Nothing refers to a kernel: each registers itself as the program starts.
        .link_lib_modifier("+whole-archive")
        .std("c++17")
        .flags(["-xc++", "-fno-exceptions", "-fno-strict-aliasing"])
        .include(include)
        .compile(&format!("{package}-kernels"));
}
