//! A file or block device as the software controller's store.
//!
//! Each read takes the fastest way that is safe for its bytes: a copy from a mapping if they are
//! in the page cache, io_uring with `O_DIRECT` if not, and plain reads on a pool of threads where
//! either of those is refused.

mod job;
mod lock;
mod mapped;
mod medium;
mod open;
mod pool;
mod residency;
mod session;
mod sigbus;
mod sync;
mod uring;
mod version;

use std::{
    fmt,
    path::Path,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

pub use mapped::Mapped;
pub use medium::Interceptor;
pub use open::Backing;
pub(crate) use sigbus::stay_loaded;
pub use version::FileVersion;

use self::{medium::Medium, pool::Pool, residency::Residency, session::FileSession, uring::Uring};
use super::{
    Shape, Store,
    store::{Session, Waker},
};
use crate::{Error, ErrorKind, Result, error, log::log};

/// How a file is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// Chosen for each command.
    #[default]
    Auto,
    /// Copies from a mapping. It never writes: writes go as with `Pread`.
    Mmap,
    /// io_uring with `O_DIRECT`.
    IoUring,
    /// Plain reads and writes on as many threads as there are commands.
    Pread,
}

impl Engine {
    const ALL: [Self; 4] = [Self::Auto, Self::Mmap, Self::IoUring, Self::Pread];
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Mmap => "mmap",
            Self::IoUring => "io_uring",
            Self::Pread => "pread",
        })
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found =
            Self::ALL.into_iter().find(|engine| engine.to_string() == text.replace('-', "_"));
        found.ok_or_else(|| error!(Usage, "the engines are auto, mmap, io_uring and pread"))
    }
}

/// An open file and its engines.
pub struct FileStore {
    backing: Arc<Backing>,
    medium: Arc<Medium>,
    engine: Engine,
    mapped: Option<Mapped>,
    residency: Option<Residency>,
    /// Whether io_uring and `O_DIRECT` both work, and may be used.
    direct: bool,
    pool: Pool,
    /// Which engines have moved data, by their place in [`Engine::ALL`].
    used: [AtomicBool; 4],
    warnings: Vec<String>,
}

impl FileStore {
    /// Opens `path`. An engine that was asked for by name and cannot work is an error.
    pub fn open(path: &Path, writable: bool, engine: Engine) -> Result<Arc<Self>> {
        let backing = Arc::new(Backing::open(path, writable)?);
        let attempt = |wanted: Engine| engine == wanted || engine == Engine::Auto;
        let mut warnings = Vec::new();
        let mut refuse = |refused: Engine, error: Error| {
            let error =
                error.context(format!("cannot use the {refused} engine on {}", path.display()));
            if engine != Engine::Auto {
                return Err(error.with_help("leave the engine at auto"));
            }
            log!(WARN, "{}", error.message());
            warnings.push(error.message().to_owned());
            Ok(())
        };
        let mut mapped = None;
        if attempt(Engine::Mmap) {
            Mapped::new(&backing)
                .map(|map| mapped = Some(map))
                .or_else(|error| refuse(Engine::Mmap, error))?;
        }
        let mut direct = false;
        if attempt(Engine::IoUring) {
            Uring::probe(&backing)
                .map(|()| direct = true)
                .or_else(|error| refuse(Engine::IoUring, error))?;
        }
        let residency =
            (engine == Engine::Auto && mapped.is_some()).then(|| Residency::new(&backing));
        let (pool, used) = (Pool::new(), Default::default());
        let medium = Arc::new(Medium::new(backing.clone()));
        Ok(Arc::new(Self {
            backing,
            medium,
            engine,
            mapped,
            residency,
            direct,
            pool,
            used,
            warnings,
        }))
    }

    /// The engines that `auto` had to leave out, and why.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The controller that serves it.
    pub fn shape(&self) -> Shape {
        Shape::new(self.backing.bytes(), self.backing.block_shift(), self.backing.is_writable())
    }

    /// The file.
    pub fn backing(&self) -> &Arc<Backing> {
        &self.backing
    }

    /// Whether a command has begun to write the file since the last call.
    pub fn take_written(&self) -> bool {
        self.medium.written.swap(false, Relaxed)
    }

    /// Forgets which engines were used, so that [`Store::engine`] tells of what follows alone.
    pub fn forget_engines(&self) {
        self.used.iter().for_each(|used| used.store(false, Relaxed));
    }

    /// For tests: stalls, shortens or fails the calls that commands make. Only the first one counts.
    #[cfg(feature = "internals")]
    pub fn intercept(&self, interceptor: Interceptor) {
        self.medium.interceptor.get_or_init(|| interceptor);
    }

    fn note(&self, engine: Engine) {
        // Every worker reads this line for every command, so it is written only once.
        if !self.used[engine as usize].load(Relaxed) {
            self.used[engine as usize].store(true, Relaxed);
            log!(DEBUG, "{} is now served by the {engine} engine", self.backing.path().display());
        }
    }
}

impl Store for FileStore {
    fn session(self: Arc<Self>, waker: Arc<Waker>) -> Box<dyn Session> {
        Box::new(FileSession::new(self, waker))
    }

    fn sync(&self, timeout: Duration) -> bool {
        let (medium, (sender, result)) = (self.medium.clone(), crossbeam_channel::bounded(1));
        let sync = move || {
            let synced = medium.sync().is_ok();
            // The file must be free by the time that the caller goes on.
            drop(medium);
            sender.send(synced)
        };
        match thread::Builder::new().name("nvm-file".into()).spawn(sync) {
            Ok(_) => result.recv_timeout(timeout).unwrap_or(false),
            Err(_) => self.medium.sync().is_ok(),
        }
    }

    fn cause(&self, kind: ErrorKind) -> Option<Error> {
        // Only jobs and syncs share the medium.
        let stuck = (Arc::strong_count(&self.medium) > 1).then(|| {
            error!(Timeout, "a call to the file system has not returned").with_help(
                "if it is only slow, raise the timeout. Until the call returns it may still use its \
                 buffer, the drive cannot be reset, and no other writer can open the file",
            )
        });
        match kind {
            ErrorKind::Command(status) => self.medium.cause(status),
            ErrorKind::Timeout => stuck,
            // A shutdown whose sync fails, or does not return, ends in a fatal status.
            ErrorKind::Controller => self.medium.loss().or(stuck),
            _ => None,
        }
    }

    fn engine(&self) -> String {
        let used =
            Engine::ALL.into_iter().filter(|&engine| self.used[engine as usize].load(Relaxed));
        let names: Vec<_> = used.map(|engine| engine.to_string()).collect();
        if names.is_empty() { self.engine.to_string() } else { names.join("+") }
    }
}
