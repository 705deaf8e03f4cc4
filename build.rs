//! Tells dependants where the headers are, and the simulator where our kernels' sources are.

fn main() {
    let root = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    println!("cargo:include={root}/include");
    println!("cargo:source={root}/src");
    // The library embeds all of this folder.
    println!("cargo:rerun-if-changed=include");
}
