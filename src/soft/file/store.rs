//! An open file, and the engines that work on it.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::{
    Backing, Engine, Mapped, PageCache, medium::Medium, pool::Pool, probe::Probe,
    residency::Residency, uring::Uring,
};
use crate::{Error, Result, log::log, soft::Shape};

/// An open file and its engines.
pub struct FileStore {
    pub(super) backing: Arc<Backing>,
    pub(super) medium: Arc<Medium>,
    pub(super) engine: Engine,
    pub(super) mapped: Option<Mapped>,
    pub(super) probe: Probe,
    pub(super) page_cache: PageCache,
    /// A direct read needs its offset, length and memory to be multiples of this.
    pub(super) direct_alignment: u64,
    pub(super) residency: Option<Residency>,
    /// Whether io_uring and `O_DIRECT` both work, and may be used.
    pub(super) direct: bool,
    pub(super) pool: Pool,
    /// Which engines have moved data, by their place in [`Engine::ALL`].
    pub(super) used: [AtomicBool; 4],
    warnings: Vec<String>,
}

impl FileStore {
    /// Opens `path`. An engine that was asked for by name and cannot work is an error.
    pub fn open(
        path: &Path,
        writable: bool,
        engine: Engine,
        page_cache: PageCache,
    ) -> Result<Arc<Self>> {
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
        if engine == Engine::Auto && page_cache != PageCache::Bypass {
            // Reading ahead of a row that misses would fill memory with rows that nobody wants.
            let _ = posix_fadvise(backing.file(), 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        }
        let residency = (engine == Engine::Auto).then(|| Residency::new(backing.bytes()));
        let (pool, used) = (Pool::new(), Default::default());
        let medium = Arc::new(Medium::new(backing.clone()));
        Ok(Arc::new(Self {
            probe: Probe::of(&backing),
            direct_alignment: backing.direct_alignment(),
            page_cache,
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

    /// What reading adds to the page cache.
    pub fn page_cache(&self) -> PageCache {
        self.page_cache
    }

    /// The file.
    pub fn backing(&self) -> &Arc<Backing> {
        &self.backing
    }

    /// Whether a command has begun to write the file since the last call.
    pub fn take_written(&self) -> bool {
        self.medium.written.swap(false, Relaxed)
    }

    /// Forgets which engines were used, so that `Store::engine` tells of what follows alone.
    pub fn forget_engines(&self) {
        self.used.iter().for_each(|used| used.store(false, Relaxed));
    }

    /// For tests: stalls, shortens or fails the calls that commands make. Only the first one counts.
    #[cfg(feature = "internals")]
    pub fn intercept(&self, interceptor: super::Interceptor) {
        self.medium.interceptor.get_or_init(|| interceptor);
    }

    pub(super) fn note(&self, engine: Engine) {
        // Every worker reads this line for every command, so it is written only once.
        if !self.used[engine as usize].load(Relaxed) {
            self.used[engine as usize].store(true, Relaxed);
            log!(DEBUG, "{} is now served by the {engine} engine", self.backing.path().display());
        }
    }
}
