//! Copies the headers to where maturin takes them from, for `nvm_gpu.include_dir()`.

use std::{env, fs, io, path::Path};

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name))?;
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let from = env::var("DEP_NVM_INCLUDE").expect("nvm-gpu's build script names its headers");
    let to = Path::new(&env::var("OUT_DIR").expect("cargo sets OUT_DIR")).join("include");
    println!("cargo:rerun-if-changed={from}");
    // A header that has since been removed must not stay.
    if to.exists() {
        fs::remove_dir_all(&to)?;
    }
    copy_tree(from.as_ref(), &to)
}
