//! A file set as the software controller's store.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    Shape, Store, Threads, Workers,
    store::{Operation, Session},
};
use crate::{
    Error, ErrorKind, Result,
    file::{self, Action, Disk, FileSet, Tag},
    nvme::spec::Status,
    poll::Pollers,
    wait,
};

/// Turns commands into a file set's requests, and their errors into statuses.
struct FileStore {
    files: Arc<FileSet>,
    /// The latest cause of each status.
    causes: Mutex<Vec<(Status, Error)>>,
}

/// The controller's shape and its backend for `files`, with blocks of 2^`block_shift` bytes.
pub fn serve_files(
    files: &Arc<FileSet>,
    block_shift: u32,
    threads: Threads,
) -> Result<(Shape, Workers)> {
    // No controller has a namespace of no blocks.
    let shape = Shape::new(files.bytes().max(1), block_shift, files.is_writable());
    let store = Arc::new(FileStore { files: files.clone(), causes: Mutex::default() });
    Ok((shape.clone(), Workers::new(shape, store, threads)?))
}

impl FileStore {
    /// The status of a command with this result. It keeps the cause of a failure.
    #[inline]
    fn status(&self, action: Action, result: Result<()>) -> Status {
        let Err(cause) = result else { return Status::SUCCESS };
        let status = match cause.raw_os_error() {
            _ if action == Action::Read => Status::READ_ERROR,
            Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Status::CAPACITY_EXCEEDED,
            Some(libc::EROFS | libc::EPERM) => Status::WRITE_PROTECTED,
            _ => Status::WRITE_FAULT,
        };
        let mut causes = self.causes.lock();
        causes.retain(|(known, _)| *known != status);
        causes.push((status, cause));
        status
    }
}

impl Store for FileStore {
    fn session(self: Arc<Self>) -> Box<dyn Session> {
        let session = file::Session::new(self.files.clone(), || Pollers::get().wake());
        Box::new(FileSession { store: self, session })
    }

    fn sync(self: Arc<Self>, timeout: Duration) -> bool {
        wait::uninterrupted(|| file::flush(&self.files, timeout)).is_ok()
    }

    fn cause(&self, kind: ErrorKind) -> Option<Error> {
        match kind {
            ErrorKind::Command(status) => {
                let causes = self.causes.lock();
                causes.iter().find(|(known, _)| *known == status).map(|(_, cause)| cause.clone())
            }
            ErrorKind::Timeout => self.files.stuck_call(),
            // A shutdown whose sync fails, or does not return, ends in a fatal status.
            ErrorKind::Controller => self.files.loss().or_else(|| self.files.stuck_call()),
            _ => None,
        }
    }

    fn engine(&self) -> String {
        self.files.engine_names()
    }
}

struct FileSession {
    store: Arc<FileStore>,
    session: file::Session,
}

impl Session for FileSession {
    fn prefetch(&self, offset: u64, length: u64) {
        self.session.prefetch(offset, length);
    }

    fn start(&mut self, operation: &Operation<'_>) -> Option<Status> {
        // SAFETY: an operation's segments come from its bus map, which keeps them allocated.
        let result = unsafe { self.session.start(operation) }?;
        Some(self.store.status(operation.action, result))
    }

    fn collect(&mut self, done: &mut Vec<(Tag, Status)>) {
        self.session
            .collect(|tag, action, result| done.push((tag, self.store.status(action, result))));
    }

    fn disk(&self) -> Disk {
        self.session.disk()
    }
}
