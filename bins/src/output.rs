//! An output file that appears only when it is complete.

use std::{
    ffi::OsString,
    fs::{self, File, Metadata, OpenOptions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use nvm_gpu::{Error, Result, error, internals::file::Replacement};
use parking_lot::Mutex;

use crate::progress::waiting;

/// A device and an inode: a file's own, or with a name those of the directory that it will be in.
type Identity = (u64, u64, Option<OsString>);

/// What this process has outputs on.
static TAKEN: Mutex<Vec<Identity>> = Mutex::new(Vec::new());

enum Target {
    /// It has no name until it is finished, so even `kill -9` leaves what was there.
    New(Replacement),
    Stream(File),
}

pub struct Output {
    target: Target,
    path: PathBuf,
}

fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino(), None)
}

fn duplicate(stream: impl AsFd) -> Option<(File, Metadata)> {
    let file = File::from(stream.as_fd().try_clone_to_owned().ok()?);
    file.metadata().ok().map(|metadata| (file, metadata))
}

/// Says that results go to stdout, so that no output may.
pub fn reserve_stdout() {
    TAKEN.lock().extend(duplicate(io::stdout()).map(|(_, stdout)| identity(&stdout)));
}

fn take(identity: Identity, path: &Path) -> Result<()> {
    let mut taken = TAKEN.lock();
    if taken.contains(&identity) {
        return Err(error!(Invalid, "the output, {}, is another output too", path.display())
            .with_help("give each a file of its own"));
    }
    taken.push(identity);
    Ok(())
}

impl Output {
    /// Refuses each of `inputs` and every other output under any name, and every block device.
    pub fn create(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let name = path.display();
        let failed = |cause| Error::os(format!("cannot write {name}"), cause);
        let stream = |file| Ok(Self { target: Target::Stream(file), path: path.into() });
        let existing = fs::metadata(path).ok();
        if let Some(existing) = &existing {
            let same = |other: &Metadata| identity(other) == identity(existing);
            if inputs.iter().any(|input| fs::metadata(input).is_ok_and(|input| same(&input))) {
                return Err(error!(Invalid, "the output, {name}, is the input"));
            }
            if existing.file_type().is_block_device() {
                return Err(error!(Invalid, "the output, {name}, is a block device"));
            }
            // A terminal or /dev/null keeps nothing that another output could spoil.
            if !existing.file_type().is_char_device() {
                take(identity(existing), path)?;
            }
            // Replacing the file behind /dev/stdout would lose what `>>` was to keep.
            if let Some((file, _)) = duplicate(io::stdout()).filter(|(_, stdout)| same(stdout)) {
                return stream(file);
            }
            if existing.is_file() && duplicate(io::stderr()).is_some_and(|(_, log)| same(&log)) {
                return Err(error!(Invalid, "the output, {name}, is where the messages go"));
            }
            // For a regular file this only proves that we may replace it. A pipe waits for its reader.
            let open = || OpenOptions::new().write(true).open(path);
            let file = waiting(&format!("opening {name}"), open).map_err(failed)?;
            if !existing.is_file() {
                return stream(file);
            }
        }
        // Through a symbolic link, it is the target that is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
        if existing.is_none() {
            let directory = fs::metadata(path.parent().unwrap_or(&path)).map_err(failed)?;
            take((directory.dev(), directory.ino(), path.file_name().map(Into::into)), &path)?;
        }
        Ok(Self { target: Target::New(Replacement::create(&path)?), path })
    }

    /// Whether what is written is seen at once.
    pub fn is_stream(&self) -> bool {
        matches!(self.target, Target::Stream(_))
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::os(format!("cannot write {}", self.path.display()), cause)
    }

    pub fn write_with(
        &mut self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let written = match &mut self.target {
            Target::New(file) => write(&mut file.file()),
            Target::Stream(file) => write(file),
        };
        written.map_err(|cause| self.failed(cause))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_with(|file| file.write_all(bytes))
    }

    /// Moves the file to stable storage, and puts it in its place.
    pub fn finish(self) -> Result<()> {
        let (Target::New(file), name) = (self.target, self.path.display()) else { return Ok(()) };
        waiting(&format!("syncing {name}"), || file.commit())
    }
}
