//! Making files, changing their length, and saving one whole.

use std::{
    fs::{self, File},
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Drive, OpenOptions};
use crate::{
    Error, Result,
    engine::open_drive::OpenDrive,
    error,
    file::{Replacement, set_length},
    nvme::volume::Target,
};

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
        let (path, file) = (path.as_ref(), Replacement::create(path.as_ref())?);
        set_length(file.file(), path, bytes)?;
        let written = file.with_write_behind(|| {
            let drive = self.clone().write(true).open(file.descriptor_path())?;
            write(&drive).and(drive.close())
        });
        written.map_err(|error| error.context(format!("cannot save {}", path.display())))?;
        file.commit()
    }
}

impl Drive {
    /// [`OpenOptions::create`] with the usual options.
    pub fn create(path: impl AsRef<Path>, bytes: u64) -> Result<Self> {
        OpenOptions::new().create(path, bytes)
    }

    /// Gives a writable file `bytes`: it loses its end, or gains zeros whose space is reserved.
    ///
    /// The call first waits for unchecked calls, and flushes. The drive's tables keep their rows, and start again with
    /// empty caches. It is refused while a CUDA graph, [`Queues`](crate::Queues) or a table's slots use the drive.
    pub fn resize(&self, bytes: u64) -> Result<()> {
        let old = self.shared.get()?;
        let name = old.storage().name().to_owned();
        let refuse = |why: &str| error!(Invalid, "cannot resize {name}: {why}");
        if !old.storage().is_writable() {
            return Err(refuse("it was opened for reading only"));
        }
        let files = old.storage().only_file_set().cloned();
        let (Some(files), [path]) = (files, self.names()) else {
            return Err(error!(Unsupported, "cannot resize {name}: it is not one file"));
        };
        let path = Path::new(path);
        let file = File::options().write(true).open(path);
        let file = file.map_err(|cause| Error::os(format!("cannot resize {name}"), cause))?;
        let is_own = |found: fs::Metadata| {
            found.is_file() && files.only_file().is_some_and(|own| own.is_same(&found))
        };
        if !file.metadata().is_ok_and(is_own) {
            return Err(refuse("it is not the regular file that was opened"));
        }
        old.wait().and(old.flush(&old.whole))?;
        if !old.let_go_of_gpus() {
            return Err(refuse("a CUDA graph, queues, an array or a table's slots use it")
                .with_help("close them first"));
        }
        drop(old);
        let is_swapped = self.shared.replace(|old: &mut Option<Arc<OpenDrive>>| {
            // Only growing is likely to fail, and it harms no reader.
            if bytes > self.size() {
                set_length(&file, path, bytes)?;
            }
            let tables = old.take().map(|old| std::mem::take(&mut *old.tables.lock()));
            // A buffer may outlive its queues, and would keep the lock.
            files.unlock();
            set_length(&file, path, bytes)?;
            drop((file, files));
            let new = old.insert(Arc::new(self.options.open_target(&Target::Path(path.into()))?));
            *new.tables.lock() = tables.unwrap_or_default();
            self.size.store(new.storage().bytes(), Relaxed);
            Ok(())
        })?;
        if is_swapped { Ok(()) } else { Err(refuse("another thread is using it")) }
    }
}
