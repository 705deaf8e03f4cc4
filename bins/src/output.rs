//! An output file that appears only when it is complete.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use nvm_gpu::{Error, Result, error};
use tempfile::TempPath;

/// A regular file is written under another name and renamed, so a failed run leaves what was there.
pub struct Output {
    file: File,
    path: PathBuf,
    temporary: Option<TempPath>,
}

impl Output {
    /// Refuses each of `inputs` under any name, and every block device.
    pub fn create(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let name = path.display();
        let failed = |cause| Error::os(format!("cannot write {name}"), cause);
        let existing = fs::metadata(path).ok();
        if let Some(existing) = &existing {
            let same = |input: fs::Metadata| {
                (input.dev(), input.ino()) == (existing.dev(), existing.ino())
            };
            if inputs.iter().any(|input| fs::metadata(input).is_ok_and(same)) {
                return Err(error!(Invalid, "the output, {name}, is the input"));
            }
            if existing.file_type().is_block_device() {
                return Err(error!(Invalid, "the output, {name}, is a block device"));
            }
            // Replacing the file behind /dev/stdout would lose what `>>` was to keep.
            let stdout = io::stdout().as_fd().try_clone_to_owned().map(File::from);
            if let Some(file) = stdout.ok().filter(|file| file.metadata().is_ok_and(same)) {
                return Ok(Self { file, path: path.into(), temporary: None });
            }
            // For a regular file this only proves that we may replace it.
            let file = OpenOptions::new().write(true).open(path).map_err(failed)?;
            if !existing.is_file() {
                return Ok(Self { file, path: path.into(), temporary: None });
            }
        }
        // Through a symbolic link, it is the target that is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
        let directory = path.parent().unwrap_or(Path::new("/"));
        fs::metadata(directory).map_err(failed)?;
        let permissions = existing.map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let mut builder = tempfile::Builder::new();
        let created =
            builder.prefix(".nvm-output-").permissions(permissions).tempfile_in(directory);
        let (file, temporary) = created.map_err(failed)?.into_parts();
        Ok(Self { file, path, temporary: Some(temporary) })
    }

    /// For writers that report their own errors.
    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let what = || format!("cannot write {}", self.path.display());
        (&self.file).write_all(bytes).map_err(|cause| Error::os(what(), cause))
    }

    /// Puts the file in its place.
    pub fn finish(self) -> Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        (self.file.sync_data().and_then(|()| Ok(temporary.persist(&self.path)?)))
            .map_err(|cause| Error::os(format!("cannot write {}", self.path.display()), cause))
    }
}
