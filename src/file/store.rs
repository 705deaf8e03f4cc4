//! An open file, and the engines that work on it.

use std::{
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use memmap2::MmapOptions;

use super::{
    Backing, Engine, FileVersion, Files, Mapped, PageCache, Reader, StrictVersion, Visitor,
    medium::Medium,
    pool::Pool,
    probe::{Probe, page_bytes},
    residency::Residency,
    uring::Uring,
};
use crate::{
    Error, Result, error,
    log::log,
    nvme::{
        dma::HostMemory,
        soft::{Shape, store::Action},
    },
};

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
    /// Whether a read, and whether a write, has gone through the page cache.
    buffered: [AtomicBool; 2],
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
        let may_copy_writes = writable
            && engine == Engine::Auto
            && page_cache != PageCache::Bypass
            && !backing.is_device();
        let mut mapped = None;
        if attempt(Engine::Mmap) {
            Mapped::open(&backing, may_copy_writes)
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
            backing.read_no_page_ahead();
        }
        let residency = (engine == Engine::Auto).then(|| Residency::new(backing.bytes()));
        let (pool, (used, buffered)) = (Pool::new(), Default::default());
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
            buffered,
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

    /// Forgets which engines were used, so that `Store::engine` tells of what follows alone.
    pub fn forget_engines(&self) {
        self.used.iter().chain(&self.buffered).for_each(|used| used.store(false, Relaxed));
    }

    /// Whether any engine has moved data since then.
    pub fn has_moved_data(&self) -> bool {
        self.used.iter().chain(&self.buffered).any(|used| used.load(Relaxed))
    }

    /// Whether a write, or else a read, has gone through the page cache since then.
    pub fn has_buffered(&self, writes: bool) -> bool {
        let is_mapped = !writes && self.used[Engine::Mmap as usize].load(Relaxed);
        is_mapped || self.buffered[usize::from(writes)].load(Relaxed)
    }

    pub(super) fn note_buffered(&self, action: Action) {
        let flag = &self.buffered[usize::from(matches!(action, Action::Write { .. }))];
        if !flag.load(Relaxed) {
            flag.store(true, Relaxed);
        }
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

impl Files for FileStore {
    fn name(&self) -> String {
        self.backing.path().display().to_string()
    }

    fn bytes(&self) -> u64 {
        self.backing.bytes()
    }

    fn page_cache(&self) -> PageCache {
        self.page_cache
    }

    fn is_in_memory(&self) -> bool {
        self.backing.is_in_memory()
    }

    fn map(&self) -> Result<Arc<HostMemory>> {
        if self.backing.is_device() {
            return Err(error!(Unsupported, "a block device does not show when it has changed"));
        }
        if matches!(self.probe, Probe::None) {
            return Err(error!(
                Unsupported,
                "its file system tells only its writers what is cached"
            ));
        }
        let bytes = self.backing.bytes().next_multiple_of(page_bytes() as u64);
        let map = MmapOptions::new().len(bytes as usize).map_raw_read_only(self.backing.file());
        let map = map.map_err(|cause| Error::os("cannot map the file", cause))?;
        Ok(Arc::new(HostMemory::from_map(map)))
    }

    fn each_file(&self, visit: &mut Visitor<'_>) -> Result<()> {
        visit(self.backing.file(), 0..self.backing.bytes(), 0)
    }

    fn reader(&self) -> Reader<'_> {
        let (backing, own) = (&self.backing, self.backing.reopen(0).ok());
        Box::new(move |offset, data| {
            backing.read_through(own.as_ref().unwrap_or(backing.file()), offset, data)
        })
    }

    fn is_cached(&self, start: *const u8, bytes: Range<u64>) -> bool {
        self.probe.finds(start, bytes.start, bytes.end - bytes.start)
    }

    fn version(&self) -> Option<FileVersion> {
        self.backing.version()
    }

    fn strict_version(&self) -> Option<StrictVersion> {
        self.backing.strict_version()
    }

    fn settle(&self) {
        self.backing.settle();
    }

    fn take_written(&self) -> bool {
        self.medium.written.swap(false, Relaxed)
    }
}
