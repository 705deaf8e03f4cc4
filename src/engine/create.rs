//! Making files, changing their length, and saving one whole.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use atomic_write_file::AtomicWriteFile;
use crossbeam_channel::RecvTimeoutError;
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
};

use super::{Drive, OpenOptions, open_drive::OpenDrive};
use crate::{
    Error, Result, error,
    nvme::{soft::block_file_size_signal, volume::Target},
    units::Bytes,
};

/// How often a save starts the writeback of what has been written.
const WRITEBACK_INTERVAL: Duration = Duration::from_millis(5);

/// Gives a file `bytes`, or leaves it as it was. New ones are reserved where the file system can, so
/// that a full disk shows now.
fn set_length(file: &File, name: &Path, bytes: u64) -> Result<()> {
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

impl OpenOptions {
    /// Makes a file of `bytes` zeros, reserves their space, and opens it for writing. It fails if the
    /// file exists.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// let drive = nvm_gpu::OpenOptions::new().create(directory.path().join("new"), 10)?;
    /// drive.resize(1000)?;
    /// drive.write_at(b"end", 997)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn create(&self, path: impl AsRef<Path>, bytes: u64) -> Result<Drive> {
        let (path, name) = (path.as_ref(), path.as_ref().display());
        if !matches!(Target::parse(path.as_os_str()), Ok(Target::Path(_))) {
            return Err(error!(Usage, "cannot create {name}: it names a drive, not a file")
                .with_help("open it as writable"));
        }
        let file = File::create_new(path)
            .map_err(|cause| Error::os(format!("cannot create {name}"), cause))?;
        let drive =
            set_length(&file, path, bytes).and_then(|()| self.clone().write(true).open(path));
        drive.inspect_err(|_| drop(fs::remove_file(path)))
    }

    /// Has `write` fill a new file of `bytes`, moves it to stable storage, and only then gives it the
    /// name `path`. After any failure or crash, a file that had the name is whole.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        bytes: u64,
        write: impl FnOnce(&Drive) -> Result<()>,
    ) -> Result<()> {
        let (path, what) = (path.as_ref(), format!("cannot save {}", path.as_ref().display()));
        if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
            return Err(error!(Invalid, "{what}: it is not a regular file"));
        }
        let file = AtomicWriteFile::open(path).map_err(|cause| Error::os(&what, cause))?;
        set_length(file.as_file(), path, bytes)?;
        // It has the old file's permissions, which may not let its owner open it again.
        let permissions = file.metadata().map_err(|cause| Error::os(&what, cause))?.permissions();
        let needs_more = permissions.mode() & 0o600 != 0o600;
        let permit =
            |permissions| if needs_more { file.set_permissions(permissions) } else { Ok(()) };
        permit(Permissions::from_mode(0o600)).map_err(|cause| Error::os(&what, cause))?;
        let (descriptor, (done, waiting)) = (file.as_raw_fd(), crossbeam_channel::bounded::<()>(0));
        let write_behind = move || {
            while waiting.recv_timeout(WRITEBACK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: it names no memory. It reports no failure that the final sync would then miss.
                unsafe { libc::sync_file_range(descriptor, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
            }
        };
        let written = thread::scope(|threads| {
            // Without it, the final sync only takes longer.
            let (_helper, _done) =
                (thread::Builder::new().spawn_scoped(threads, write_behind), done);
            // The file may have no name yet.
            let drive = self.clone().write(true).open(format!("/proc/self/fd/{descriptor}"))?;
            write(&drive).and(drive.close())
        });
        written.map_err(|error| error.context(&what))?;
        permit(permissions).and_then(|()| file.commit()).map_err(|cause| Error::os(&what, cause))
    }
}

impl Drive {
    /// [`OpenOptions::create`] with the usual options.
    pub fn create(path: impl AsRef<Path>, bytes: u64) -> Result<Self> {
        OpenOptions::new().create(path, bytes)
    }

    /// Gives a writable file `bytes`: it loses its end, or gains zeros whose space is reserved.
    ///
    /// It first waits for unchecked calls, and flushes. Its tables keep their rows, and start again with
    /// empty caches. It is refused while a CUDA graph or [`Queues`](crate::Queues) use the drive.
    pub fn resize(&self, bytes: u64) -> Result<()> {
        let (path, old) = (self.resizable_path()?, self.shared.get()?);
        let refuse = |why: &str| error!(Invalid, "cannot resize {}: {why}", path.display());
        let file = File::options().write(true).open(path);
        let file =
            file.map_err(|cause| Error::os(format!("cannot resize {}", path.display()), cause))?;
        let found = file.metadata().ok().filter(|found| found.is_file());
        let backing = old.source.volume.files().next().map(|file| file.backing().clone());
        if !found.is_some_and(|it| backing.as_ref().map_or(it.len() == 0, |own| own.is_same(&it))) {
            return Err(refuse("it is not the regular file that was opened"));
        }
        old.wait().and(old.whole.take_failure()).and_then(|()| old.flush())?;
        if !old.let_go_of_gpus() {
            return Err(
                refuse("a CUDA graph, queues or an array use it").with_help("close them first")
            );
        }
        drop(old);
        let is_swapped = self.shared.replace(|old: &mut Option<Arc<OpenDrive>>| {
            // Only growing is likely to fail, and it harms no reader.
            if bytes > self.size() {
                set_length(&file, path, bytes)?;
            }
            let tables = old.take().map(|old| std::mem::take(&mut *old.tables.lock()));
            // A buffer may outlive its queues, and would keep the lock.
            backing.iter().for_each(|backing| backing.unlock());
            set_length(&file, path, bytes)?;
            let new = old.insert(Arc::new(self.options.open_target(&Target::Path(path.into()))?));
            *new.tables.lock() = tables.unwrap_or_default();
            self.size.store(new.source.volume.bytes(), Relaxed);
            Ok(())
        })?;
        if is_swapped { Ok(()) } else { Err(refuse("another thread is using it")) }
    }

    fn resizable_path(&self) -> Result<&Path> {
        let volume = &self.shared.get()?.source.volume;
        let is_file = volume.files().next().is_some() || volume.bytes() == 0;
        match self.names() {
            _ if !volume.is_writable() => Err(error!(
                Invalid,
                "cannot resize {}: it was opened for reading only",
                volume.name()
            )),
            [name] if is_file && volume.is_identity() => Ok(Path::new(name)),
            _ => Err(error!(Unsupported, "cannot resize {}: it is not one file", volume.name())),
        }
    }
}
