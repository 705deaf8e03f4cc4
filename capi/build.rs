//! Names the shared library. Kernels compile the queues' layout in, and any minor release may
//! change that, so the name has the minor version too.

fn main() {
    let (major, minor) = (env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"));
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libnvm-gpu.so.{major}.{minor}");
    println!("cargo:rerun-if-changed=build.rs");
}
