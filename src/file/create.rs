//! Giving a file its length.

use std::{fs::File, io, path::Path, thread};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
};

use crate::{Error, Result, system::block_file_size_signal, units::Bytes};

/// Gives a file `bytes`, or leaves it as it was. New ones are reserved where the file system can, so
/// that a full disk shows now.
pub fn set_length(file: &File, name: &Path, bytes: u64) -> Result<()> {
    let set = || {
        block_file_size_signal();
        let (before, after) = (file.metadata()?.len(), i64::try_from(bytes).or(Err(Errno::EFBIG))?);
        if bytes <= before {
            return file.set_len(bytes);
        }
        match fallocate(file, FallocateFlags::empty(), before as i64, after - before as i64) {
            Err(Errno::EOPNOTSUPP) => file.set_len(bytes),
            reserved => reserved.or_else(|cause| file.set_len(before).and(Err(cause.into()))),
        }
    };
    // The signal stays blocked in that thread alone.
    let result: io::Result<()> = thread::scope(|threads| {
        thread::Builder::new().spawn_scoped(threads, set)?.join().expect("it does not panic")
    });
    result.map_err(|cause| {
        Error::os(format!("cannot give {} {}", name.display(), Bytes(bytes)), cause)
    })
}
