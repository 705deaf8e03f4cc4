//! Compiles the test kernels for the host build.

fn main() {
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .link_lib_modifier("+whole-archive")
        .std("c++17")
        .flags(["-xc++", "-fno-exceptions", "-fno-strict-aliasing"])
        .include("../include")
        .files(["src/script/script.cu", "src/script/soak.cu", "src/array/player.cu"])
        .compile("nvm_script_kernel");
    println!("cargo:rerun-if-changed=../include");
    println!("cargo:rerun-if-changed=src/script");
    println!("cargo:rerun-if-changed=src/array/player.cu");
    println!("cargo:rerun-if-changed=src/array/player.h");
}
