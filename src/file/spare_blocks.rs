//! Noticing the end of a direct write that XFS sends to new blocks.
//!
//! Such a write is to a file that has shared its blocks, even if it shares none now. It sets the file's
//! times when it starts, and the new blocks replace the old when it ends, with no new time. No call waits
//! for it. But until it ends the file's count of blocks has both the old and the new.

use std::{fs::File, os::unix::fs::MetadataExt, sync::Arc};

use nix::sys::statfs::{XFS_SUPER_MAGIC, fstatfs};

use super::{FileSet, extents::mapped_bytes};
use crate::{Error, Result};

/// The files of a set that had more blocks than their extents show.
#[derive(Default)]
pub struct SpareBlocks(Vec<Watched>);

struct Watched {
    files: Arc<FileSet>,
    number: usize,
    allocated_bytes: u64,
}

fn allocated_bytes(file: &File) -> Result<u64> {
    let metadata = file.metadata().map_err(|cause| Error::os("cannot count its blocks", cause))?;
    Ok(512 * metadata.blocks())
}

impl SpareBlocks {
    /// Counts the blocks of each file on XFS.
    pub fn find(files: &Arc<FileSet>) -> Result<Self> {
        let mut watched = Vec::new();
        for number in 0..files.descriptors.layout.files.len() {
            let opened = files.descriptors.open(number)?;
            let file = opened.file();
            if fstatfs(file).is_ok_and(|found| found.filesystem_type() != XFS_SUPER_MAGIC) {
                continue;
            }
            let allocated_bytes = allocated_bytes(file)?;
            if allocated_bytes > mapped_bytes(file)? {
                watched.push(Watched { files: files.clone(), number, allocated_bytes });
            }
        }
        Ok(Self(watched))
    }

    /// Whether a count has changed. A write has then ended, or XFS has freed blocks that none used.
    pub fn have_changed(&self) -> bool {
        self.0.iter().any(|watched| {
            let opened = watched.files.descriptors.open(watched.number);
            let now = opened.and_then(|opened| allocated_bytes(opened.file()));
            now.is_ok_and(|now| now != watched.allocated_bytes)
        })
    }
}
