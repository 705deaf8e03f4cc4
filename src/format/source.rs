//! The bytes that a header is read from.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use crate::{Error, Result, error};

type Read<'a> = Box<dyn Fn(&mut [u8], u64) -> Result<()> + 'a>;

/// A file, a drive or memory, in which a file's image starts at some byte.
pub struct Source<'a> {
    /// What errors call it.
    pub path: Arc<Path>,
    /// Its bytes.
    pub size: u64,
    /// Where the image starts.
    pub start: u64,
    /// Whether the image is all of it, so that bytes after the last tensor are damage.
    pub is_whole: bool,
    read: Read<'a>,
}

fn cannot_open(path: &Path, cause: std::io::Error) -> Error {
    match fs::read_link(path) {
        Ok(target) if cause.kind() == std::io::ErrorKind::NotFound => Error::os(
            format!("cannot open {}, a link to {}", path.display(), target.display()),
            cause,
        )
        .with_help("download the model again, or copy it with the files that its links lead to"),
        _ => Error::os(format!("cannot open {}", path.display()), cause),
    }
}

impl<'a> Source<'a> {
    /// A whole file of `size` bytes. `read` fills a slice from an offset.
    pub fn new(path: &Path, size: u64, read: impl Fn(&mut [u8], u64) -> Result<()> + 'a) -> Self {
        Self { path: path.into(), size, start: 0, is_whole: true, read: Box::new(read) }
    }

    /// A regular file, which is quicker to open this way than as a drive.
    pub fn file(path: &'a Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        if !fs::metadata(path).map_err(|cause| cannot_open(path, cause))?.is_file() {
            return Err(error!(Invalid, "{} is not a regular file", path.display()));
        }
        let file = File::open(path).map_err(|cause| cannot_open(path, cause))?;
        let size = file.metadata().map_err(|cause| cannot_open(path, cause))?.len();
        let failed = move |cause| Error::os(format!("cannot read {}", path.display()), cause);
        Ok(Self::new(path, size, move |data, offset| {
            file.read_exact_at(data, offset).map_err(failed)
        }))
    }

    /// A file's bytes in memory.
    pub fn memory(name: &str, bytes: &'a [u8]) -> Self {
        Self::new(name.as_ref(), bytes.len() as u64, |data, offset| {
            data.copy_from_slice(&bytes[offset as usize..][..data.len()]);
            Ok(())
        })
    }

    /// Makes it an image from byte `start` on, which other bytes may follow.
    #[must_use]
    pub fn image_at(self, start: u64) -> Self {
        Self { start, is_whole: false, ..self }
    }

    pub(super) fn name(&self) -> std::path::Display<'_> {
        self.path.display()
    }

    /// An error unless it has the bytes before `end`, where `what` ends.
    pub(super) fn require(&self, end: u128, what: impl std::fmt::Display) -> Result<()> {
        if end <= self.size.into() {
            return Ok(());
        }
        let (name, size) = (self.name(), self.size);
        Err(error!(
            Invalid,
            "{name} is truncated: {what} ends at byte {end}, but it has only {size}"
        ))
    }

    /// These bytes of a header. The caller must have limited `length`.
    pub(super) fn header(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        self.require(u128::from(offset) + u128::from(length), "the header")?;
        self.some(offset, length)
    }

    /// As much of `length` bytes as there is.
    pub(super) fn some(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut data = vec![0; length.min(self.size.saturating_sub(offset)) as usize];
        if !data.is_empty() {
            (self.read)(&mut data, offset)?;
        }
        Ok(data)
    }
}
