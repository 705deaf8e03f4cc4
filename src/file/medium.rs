//! A file as commands meet it: whether it is still what was opened, and why a command failed.

use std::{
    fs::File,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{Backing, open::Extent, sync::Syncs};
use crate::{
    Error, error,
    nvme::{soft::Action, spec::Status},
};

/// Stands before each system call that reads, writes or syncs. It may block; it returns the most
/// bytes that the call may move, or an error to take the call's place.
pub type Interceptor = Box<dyn Fn(Action) -> io::Result<usize> + Send + Sync>;

/// Every job holds this, and so the file's lock.
pub struct Medium {
    pub backing: Arc<Backing>,
    pub interceptor: OnceLock<Interceptor>,
    /// Set as each write command starts.
    pub written: AtomicBool,
    /// A file that never had a name, such as a memfd, cannot lose it.
    had_name: bool,
    /// The descriptor that only syncs.
    syncing: Option<File>,
    syncs: Syncs,
    /// What has happened to the file that makes all writes vain, the earlier ones too.
    damage: OnceLock<Error>,
    /// Whether a write may have made a truncated file longer again, with a hole before it.
    regrown: AtomicBool,
    /// The latest cause of each status.
    causes: Mutex<Vec<(Status, Error)>>,
}

pub fn failure_of(action: Action) -> Status {
    if action == Action::Read { Status::READ_ERROR } else { Status::WRITE_FAULT }
}

fn status_of(action: Action, error: &io::Error) -> Status {
    match error.raw_os_error() {
        _ if action == Action::Read => Status::READ_ERROR,
        Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Status::CAPACITY_EXCEEDED,
        Some(libc::EROFS | libc::EPERM) => Status::WRITE_PROTECTED,
        _ => Status::WRITE_FAULT,
    }
}

fn lost_writes(error: io::Error) -> Error {
    Error::os("writes since the last good flush may be lost, because fdatasync failed", error)
        .with_help("mend the cause, open the file again, and repeat those writes")
}

impl Medium {
    pub fn new(backing: Arc<Backing>) -> Self {
        let had_name = backing.extent().is_ok_and(|extent| extent.has_name);
        let syncing = backing.is_writable().then(|| backing.reopen(0).ok()).flatten();
        let (interceptor, written, syncs, damage, regrown, causes) = Default::default();
        Self { backing, interceptor, written, had_name, syncing, syncs, damage, regrown, causes }
    }

    /// The most bytes that the next call may move.
    pub fn allowance(&self, action: Action) -> io::Result<usize> {
        let interceptor = self.interceptor.get().filter(|_| cfg!(feature = "internals"));
        interceptor.map_or(Ok(usize::MAX), |interceptor| interceptor(action))
    }

    /// The cause of the last command that failed with `status`.
    pub fn cause(&self, status: Status) -> Option<Error> {
        self.causes.lock().iter().find(|known| known.0 == status).map(|known| known.1.clone())
    }

    fn record(&self, status: Status, cause: Error) -> Status {
        let mut causes = self.causes.lock();
        causes.retain(|known| known.0 != status);
        causes.push((status, cause));
        status
    }

    /// The status of a command whose call failed, or found the end of the file too soon.
    pub fn fail(&self, action: Action, error: io::Error) -> Status {
        if let Some(cause) = self.backing.extent().ok().and_then(|now| self.shrinkage(now)) {
            return self.record(failure_of(action), cause);
        }
        let help = match error.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT) => "free some space; fallocate reserves it ahead",
            Some(libc::EFBIG) => "raise the limit on file sizes, which `ulimit -f` shows",
            Some(libc::EPERM) => "see with lsattr whether the file has been made immutable",
            _ => "look for errors of the disk or the file system in dmesg",
        };
        let what = if action == Action::Read { "read" } else { "written" };
        let status = status_of(action, &error);
        self.record(status, Error::os(format!("the file cannot be {what}"), error).with_help(help))
    }

    fn shrinkage(&self, Extent { bytes, .. }: Extent) -> Option<Error> {
        let opened = self.backing.bytes();
        (bytes < opened).then(|| {
            error!(Os, "the file is now {bytes} bytes, and was {opened} when it was opened")
                .with_help("something else has truncated it; open it again once that is done")
        })
    }

    /// Fails if the file has been truncated or deleted. Writes ask before each call, so that they do
    /// not make it grow again. They ask afterwards too, with the offset where they `ended`: Linux has
    /// no write that refuses to extend a file, so a truncation can come between.
    pub fn check_writable(&self, ended: Option<u64>) -> Result<(), Status> {
        let now = self.backing.extent().map_err(|error| self.fail(Action::Flush, error))?;
        if let Some(cause) = self.shrinkage(now) {
            self.damage.get_or_init(|| cause);
            // A reader that must see this has seen the write's completion, which releases it.
            self.regrown.fetch_or(ended == Some(now.bytes), Relaxed);
        } else if self.had_name && !now.has_name {
            self.damage.get_or_init(|| {
                error!(
                    Os,
                    "the file has been deleted or replaced, so what is written to it is lost"
                )
                .with_help("it can still be read, for as long as it stays open")
            });
        }
        self.damage
            .get()
            .map_or(Ok(()), |cause| Err(self.record(Status::WRITE_FAULT, cause.clone())))
    }

    /// Fails if the file may have zeros where a truncation has taken its data.
    #[inline]
    pub fn check_readable(&self) -> Result<(), Status> {
        if self.regrown.load(Relaxed) { Err(self.unreadable()) } else { Ok(()) }
    }

    #[cold]
    fn unreadable(&self) -> Status {
        let cause = error!(Os, "the file was truncated during a write, and may now have a hole");
        self.record(Status::READ_ERROR, cause.with_help("its contents are lost; restore it"))
    }

    /// Moves all completed writes to stable storage.
    pub fn sync(&self) -> Result<(), Status> {
        let file = self.syncing.as_ref().unwrap_or(self.backing.file());
        let call = || loop {
            match self.allowance(Action::Flush).and_then(|_| file.sync_data()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        };
        let failed = |error| self.record(status_of(Action::Flush, &error), lost_writes(error));
        self.syncs.run(call).map_err(failed)?;
        self.check_writable(None)
    }

    /// Why no sync can succeed any more, if that is so.
    pub fn loss(&self) -> Option<Error> {
        self.syncs.failure().map(lost_writes).or_else(|| self.damage.get().cloned())
    }
}
