//! Compiled kernels on disk, named by all that went into them. The cache is only a help: where it
//! cannot be read or written, kernels are compiled each time.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::{Nvrtc, headers, nvrtc::Source};
use crate::{Result, log::log};

fn directory() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(cache.join("nvm-gpu"))
}

fn file_name(compiler: &Nvrtc, source: Source<'_>, options: &[String]) -> String {
    // NVRTC tells no patch level, but its size does.
    let size = fs::metadata(compiler.path()).map_or(0, |metadata| metadata.len());
    let identity = format!("{:?} {:?} {size}", compiler.version(), compiler.path());
    let headers = headers()
        .into_iter()
        .chain(source.headers.iter().copied())
        .flat_map(|(name, text)| [name, text]);
    let mut hash = Sha256::new();
    for part in [&identity, source.text]
        .into_iter()
        .chain(options.iter().map(String::as_str))
        .chain(headers)
    {
        hash.update(part);
        hash.update([0]);
    }
    let digits: String = hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-{digits}.cubin", source.name)
}

/// A file is the code and then its checksum: the driver would trust a damaged image.
fn read(path: &Path) -> Option<Vec<u8>> {
    let mut image = fs::read(path).ok()?;
    let checksum = image.split_off(image.len().checked_sub(32)?);
    (Sha256::digest(&image)[..] == checksum).then_some(image)
}

/// The file appears whole or not at all, however many processes race.
fn write(path: &Path, image: &[u8]) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(image)?;
    file.write_all(&Sha256::digest(image))?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

pub fn native_code(
    compiler: &Nvrtc,
    source: Source<'_>,
    architecture: u32,
    defines: &[&str],
) -> Result<Vec<u8>> {
    let name = file_name(compiler, source, &Nvrtc::options(architecture, defines));
    let path = directory().map(|directory| directory.join(name));
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    log!(DEBUG, "compiling {} with {}", source.name, compiler.path().display());
    let image = compiler.compile_source(source, architecture, defines)?.cubin;
    if let Some(path) = path {
        let _ = write(&path, &image);
    }
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/kernel.cubin");
        write(&path, b"native code").unwrap();
        assert_eq!(read(&path).unwrap(), b"native code");
        let whole = fs::read(&path).unwrap();
        for damaged in [&whole[..5], &whole[..whole.len() - 1], &whole[1..]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
