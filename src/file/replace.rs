//! Replacing a file whole: a new one is filled and synced, and only then takes the name.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{self, Path, PathBuf},
    thread,
    time::Duration,
};

use crossbeam_channel::RecvTimeoutError;
use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    unistd::linkat,
};
use tempfile::TempPath;
use xattr::FileExt;

use crate::{Error, Result, error};

/// How often a save starts the writeback of what has been written.
const WRITEBACK_INTERVAL: Duration = Duration::from_millis(5);
const ACCESS_LIST: &str = "system.posix_acl_access";

/// Who may use the file that is replaced.
struct Access {
    owner: u32,
    group: u32,
    mode: u32,
    list: Option<Vec<u8>>,
}

impl Access {
    /// The permissions of the group and of others that give nobody more than they had, whatever group the new
    /// file has.
    fn safe_for_any_group(&self) -> u32 {
        let mode = self.mode;
        // A list may deny someone what all others may do.
        let everyone = if self.list.is_some() { 0 } else { mode & mode >> 3 & 0o7 };
        everyone << 3 | everyone
    }

    /// Gives `file` as much of this as the user and the file system allow.
    fn give_to(&self, file: &File) {
        let (mode, group) = (self.mode, self.group);
        let _ = fchown(file, None, Some(group));
        let has_group = file.metadata().is_ok_and(|new| new.gid() == group);
        let has_list = match &self.list {
            Some(list) if has_group => file.set_xattr(ACCESS_LIST, list).is_ok(),
            // The directory may have given the new file one.
            _ => {
                file.remove_xattr(ACCESS_LIST).is_ok()
                    || !matches!(file.get_xattr(ACCESS_LIST), Ok(Some(_)))
            }
        };
        let others = if has_group && has_list { mode & 0o77 } else { self.safe_for_any_group() };
        let _ = file.set_permissions(Permissions::from_mode(mode & 0o700 | others));
        // Last, since only its owner may do the above.
        let _ = fchown(file, Some(self.owner), None);
    }
}

/// A new file, which is removed unless it is committed.
pub struct Replacement {
    path: PathBuf,
    file: File,
    /// Its hidden name, on a file system that has no files without one.
    name: Option<TempPath>,
    old: Option<Access>,
}

fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::os(format!("cannot write {}", path.display()), cause)
}

/// Has `make` put a file at a new hidden name in `folder`.
fn hidden_name<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    Ok(tempfile::Builder::new().prefix(".nvm-gpu-").make_in(folder, make)?.into_parts())
}

impl Replacement {
    /// Makes the file that is to have the name `path`.
    pub fn create(path: &Path) -> Result<Self> {
        let failed = |cause| cannot_write(path, cause);
        let old = fs::metadata(path).ok();
        let absolute = path::absolute(path).map_err(failed)?;
        let is_file = old.as_ref().is_none_or(|old| old.is_file());
        let Some(folder) = absolute.parent().filter(|_| is_file) else {
            return Err(error!(
                Invalid,
                "cannot write {}: it is not a regular file",
                path.display()
            ));
        };
        let old = old.map(|old| Access {
            owner: old.uid(),
            group: old.gid(),
            mode: old.mode(),
            list: xattr::get_deref(path, ACCESS_LIST).ok().flatten(),
        });
        let mut options = File::options();
        options
            .write(true)
            .mode(old.as_ref().map_or(0o666, |old| 0o600 | old.safe_for_any_group()));
        let (file, name) = match options.clone().custom_flags(libc::O_TMPFILE).open(folder) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EISDIR)) => {
                let (file, name) = hidden_name(folder, |name| options.create_new(true).open(name))
                    .map_err(failed)?;
                (file, Some(name))
            }
            unnamed => (unnamed.map_err(failed)?, None),
        };
        Ok(Self { path: absolute, file, name, old })
    }

    /// The new file.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// A path by which it can be opened again.
    pub fn descriptor_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// The error of a call on it.
    pub fn failed(&self, cause: io::Error) -> Error {
        cannot_write(&self.path, cause)
    }

    /// Runs `write`, and starts the writeback of what it has written meanwhile.
    pub fn with_write_behind(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let (done, waiting) = crossbeam_channel::bounded::<()>(0);
        let write_behind = move || {
            while waiting.recv_timeout(WRITEBACK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: the call names no memory. It reports no failure that the final sync would then miss.
                unsafe {
                    libc::sync_file_range(self.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
                };
            }
        };
        thread::scope(|threads| {
            // Without this thread, the final sync only takes longer.
            let _helper = thread::Builder::new().spawn_scoped(threads, write_behind);
            let _ends_helper = done;
            write()
        })
    }

    /// Gives it the old file's access, moves it to stable storage, and renames it.
    pub fn commit(self) -> Result<()> {
        let source = self.descriptor_path();
        let Self { path, file, name, old } = self;
        let (folder, failed) =
            (path.parent().expect("`create` has checked"), |cause| cannot_write(&path, cause));
        if let Some(old) = old {
            old.give_to(&file);
        }
        file.sync_all().map_err(failed)?;
        let link = |name: &Path| {
            Ok(linkat(AT_FDCWD, &source, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?)
        };
        let name = match name {
            Some(name) => name,
            None => hidden_name(folder, link).map_err(failed)?.1,
        };
        // Some mounts store a file only as it is closed, and rename none that is open.
        drop(file);
        name.persist(&path).map_err(|refusal| failed(refusal.error))?;
        // A folder that may be written but not read cannot be synced, and nor can some mounts' folders.
        match File::open(folder).and_then(|folder| folder.sync_all()) {
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EACCES | libc::EINVAL)) => {
                Err(failed(cause))
            }
            _ => Ok(()),
        }
    }
}
