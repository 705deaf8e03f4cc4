//! The bytes of one file or many.

use std::{
    fs::File,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Engine, FilePart, OpenFile, PageCache, Version,
    descriptors::Descriptors,
    engine::{self, Usage},
    health::{self, Health},
    layout::Layout,
    mappings::Mappings,
    open::{FileSystem, OpenMode},
    page_cache::Policy,
    pool::Pool,
    probe::Probe,
    residency::Residency,
    tracker::{Subject, Tracker},
};
use crate::{Error, Result, error, log::log, wait::Backoff};

/// Twice the longest tick of Linux's clock. It ends the wait for a time that lies in the future.
const LONGEST_TICK: Duration = Duration::from_millis(20);

/// How to open a [`FileSet`].
#[derive(Clone, Copy, Debug)]
pub struct FileOptions {
    /// Whether the files may be written. They must then have no other writer of ours.
    pub writable: bool,
    /// How they are read. An engine that is asked for by name and cannot work is an error.
    pub engine: Engine,
    /// What reading them adds to the page cache.
    pub page_cache: PageCache,
}

impl FileOptions {
    fn tries(&self, engine: Engine) -> bool {
        self.engine == engine || self.engine == Engine::Auto
    }

    /// Whether any read goes through the page cache by choice.
    fn uses_page_cache(&self) -> bool {
        self.engine == Engine::Auto && self.page_cache != PageCache::Bypass
    }

    /// A writer that uses the page cache keeps to one descriptor, so that a lease can show it alone.
    fn mode(&self) -> OpenMode {
        let direct = self.tries(Engine::IoUring) && !(self.writable && self.uses_page_cache());
        OpenMode { writable: self.writable, direct }
    }
}

/// One file or block device, or parts of up to 25,000 files, as one space of bytes.
pub struct FileSet {
    name: String,
    pub(super) options: FileOptions,
    pub(super) descriptors: Descriptors,
    /// There are none for a set of no bytes, or where the file system refuses them.
    pub(super) mappings: Option<Mappings>,
    /// For each file, how to ask what is cached.
    pub(super) probes: Vec<Probe>,
    is_in_memory: bool,
    /// Whether no file is on a network file system, or on any other that we do not know.
    is_local: bool,
    pub(super) residency: Residency,
    pub(super) policy: Policy,
    /// Whether requests that miss the page cache go to io_uring, and not to the pool.
    pub(super) uses_uring: bool,
    /// What a direct read's offset, length and memory must be multiples of, if `O_DIRECT` may be used.
    pub(super) direct_alignment: Option<u64>,
    pub(super) pool: Arc<Pool>,
    pub(super) health: Health,
    tracker: Mutex<Tracker>,
    usage: Usage,
    warnings: Vec<String>,
}

/// While this lives, the set's version is kept fit for a cache to rely on, even where that takes a sync
/// or a round trip to a server.
pub struct StrictGuard(Arc<FileSet>);

impl Drop for StrictGuard {
    fn drop(&mut self) {
        self.0.tracker.lock().remove_dependant();
    }
}

impl FileSet {
    /// Opens all of a file or a block device.
    pub fn open(path: &Path, options: FileOptions) -> Result<Arc<Self>> {
        let file = OpenFile::open_as(path, options.mode())?;
        Self::new(Layout::whole(&file)?, vec![file], options)
    }

    /// Opens parts of files, and returns the set's address of each.
    pub fn join(parts: &[FilePart], options: FileOptions) -> Result<(Arc<Self>, Vec<u64>)> {
        let (layout, starts) = Layout::join(parts)?;
        Ok((Self::new(layout, Vec::new(), options)?, starts))
    }

    /// Opens whole files, each straight after the one before, and returns the offset of each.
    pub fn concat(paths: &[PathBuf], options: FileOptions) -> Result<(Arc<Self>, Vec<u64>)> {
        let (layout, starts) = Layout::concat(paths, options.writable)?;
        Ok((Self::new(layout, Vec::new(), options)?, starts))
    }

    /// Opens the very same files again. It takes none of this set's locks, so a forked child may call it.
    pub fn open_again(&self) -> Result<Arc<Self>> {
        let held = self.descriptors.held().iter().map(|file| file.open_again(self.options.mode()));
        Self::new(self.descriptors.layout.clone(), held.collect::<Result<_>>()?, self.options)
    }

    fn new(layout: Layout, opened: Vec<OpenFile>, options: FileOptions) -> Result<Arc<Self>> {
        let mut set = Self {
            name: layout.name(),
            options,
            mappings: None,
            probes: Vec::new(),
            is_in_memory: true,
            is_local: true,
            residency: Residency::new(layout.mapped_bytes),
            policy: Policy::new(options.page_cache),
            uses_uring: false,
            direct_alignment: None,
            pool: Arc::default(),
            health: Health::default(),
            tracker: Mutex::new(Tracker::new()),
            usage: Usage::default(),
            warnings: Vec::new(),
            descriptors: Descriptors::new(
                layout,
                opened,
                options.mode(),
                options.uses_page_cache(),
            )?,
        };
        for number in 0..set.descriptors.layout.files.len() {
            let file = set.descriptors.open(number)?;
            if number == 0 && set.bytes() > 0 {
                set.choose_engines(&file)?;
            }
            set.add(number, &file)?;
        }
        set.version()?;
        Ok(Arc::new(set))
    }

    /// Finds out which engines work on the `first` file. A later file that refuses `O_DIRECT` gets
    /// buffered calls.
    fn choose_engines(&mut self, first: &OpenFile) -> Result<()> {
        let options = self.options;
        let stores = options.writable && options.uses_page_cache() && !first.is_device();
        match Mappings::reserve(
            &self.descriptors.layout,
            first,
            options.tries(Engine::Mmap),
            stores,
        ) {
            Ok(mappings) => self.mappings = Some(mappings),
            Err(error) => self.do_without(Engine::Mmap, error)?,
        }
        if self.mappings.is_some() && self.mapping().is_none() {
            self.do_without(
                Engine::Mmap,
                error!(Unsupported, "too many files are mapped already"),
            )?;
        }
        if options.tries(Engine::IoUring) {
            let direct = options.mode().direct;
            let probed = if direct { engine::probe_direct(first) } else { Ok(()) };
            match probed.and_then(|()| engine::probe_uring()) {
                Ok(()) => {
                    self.uses_uring = true;
                    self.direct_alignment = direct.then(|| first.direct_alignment());
                }
                Err(error) => self.do_without(Engine::IoUring, error)?,
            }
        }
        Ok(())
    }

    /// Notes that `engine` cannot work. That is an error if it was asked for by name.
    fn do_without(&mut self, engine: Engine, cause: Error) -> Result<()> {
        let error = cause.context(format!("cannot use the {engine} engine on {}", self.name));
        if self.options.engine == engine {
            return Err(error.with_help("leave the engine at auto"));
        }
        if self.options.engine == Engine::Auto {
            log!(WARN, "{}", error.message());
            self.warnings.push(error.message().to_owned());
        }
        Ok(())
    }

    /// Maps the file `number`, and starts to track it.
    fn add(&mut self, number: usize, file: &OpenFile) -> Result<()> {
        // Once a large set has closed a file, its mappings hold the lock and the descriptor that syncs.
        let needs_mapping = self.options.writable && self.descriptors.held().is_empty();
        if needs_mapping {
            file.lock_while_mapped()?;
        }
        // The tracker comes first, so that it notices a change that the mapping is too early for.
        self.tracker.get_mut().add(&self.descriptors, file);
        match self
            .mappings
            .as_ref()
            .map(|it| it.map(&self.descriptors.layout.files[number], file.file()))
        {
            Some(Err(error)) if needs_mapping => return Err(error),
            None if needs_mapping => {
                return Err(error!(
                    Unsupported,
                    "cannot write {}: so many files must be mapped", self.name
                ));
            }
            Some(Err(error)) => {
                self.mappings = None;
                self.do_without(Engine::Mmap, error)?;
            }
            _ => {}
        }
        self.probes.push(Probe::of(file));
        self.is_in_memory &= file.is_in_memory();
        self.is_local &= file.file_system() != FileSystem::Other;
        Ok(())
    }

    /// What messages call the set.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The set's size.
    pub fn bytes(&self) -> u64 {
        self.descriptors.layout.size
    }

    /// Whether its files follow each other with no padding, where its addresses have some.
    pub fn is_packed(&self) -> bool {
        self.descriptors.layout.is_packed
    }

    pub(super) fn is_local(&self) -> bool {
        self.is_local
    }

    /// Says which of a set's parts has failed.
    pub(super) fn in_file(&self, file: &OpenFile, error: Error) -> Error {
        if self.only_file().is_some() { error } else { error.context(file.path().display()) }
    }

    /// Says what could not be done at one of the set's addresses, which is in the file `number`.
    pub(super) fn cannot(&self, verb: &str, number: usize, address: u64, error: Error) -> Error {
        let placement = &self.descriptors.layout.files[number];
        let (path, offset) = (placement.path.display(), placement.offset_of(address));
        error.context(format!("cannot {verb} {path} at byte {offset}"))
    }

    /// A block is 2^`block_shift` bytes: a device's sector, or 512 for files.
    pub fn block_shift(&self) -> u32 {
        self.only_file().map_or(9, OpenFile::block_shift)
    }

    /// Whether the set was opened for writing.
    pub fn is_writable(&self) -> bool {
        self.options.writable
    }

    /// Whether the page cache has the only copy of the files.
    pub fn is_in_memory(&self) -> bool {
        self.is_in_memory
    }

    /// Whether a load reads the files through the page cache.
    pub fn admits_loads(&self) -> bool {
        self.policy.admits_loads()
    }

    /// The file, unless the set is made of parts.
    pub fn only_file(&self) -> Option<&OpenFile> {
        let first = self.descriptors.held().first()?;
        (!self.descriptors.layout.is_joined).then_some(&**first)
    }

    /// Calls `visit` with each file, the bytes of it that the set has, and the set's address of the first.
    pub fn each_file(
        &self,
        mut visit: impl FnMut(&File, Range<u64>, u64) -> Result<()>,
    ) -> Result<()> {
        for (number, placement) in self.descriptors.layout.files.iter().enumerate() {
            visit(self.descriptors.open(number)?.file(), placement.bytes.clone(), placement.start)?;
        }
        Ok(())
    }

    /// The parts of files that have these bytes of the set, to be joined with others.
    pub fn parts(&self, offsets: Range<u64>) -> impl Iterator<Item = FilePart> {
        self.descriptors.layout.parts(offsets)
    }

    /// Whether `other` has the very same files.
    pub fn has_same_files(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|set| set.descriptors.layout.files.iter().map(|file| file.identity));
        own.eq(others)
    }

    /// Lets another writer open the files.
    pub fn unlock(&self) {
        self.descriptors.held().iter().for_each(|file| file.unlock());
    }

    /// The engines that `auto` had to leave out, and why.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Which engines have moved data.
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// The engines that have moved data, as in `mmap+io_uring`, or else the one that was asked for.
    pub fn engine_names(&self) -> String {
        let names: Vec<_> = self.usage.engines().map(|engine| engine.to_string()).collect();
        if names.is_empty() { self.options.engine.to_string() } else { names.join("+") }
    }

    pub(super) fn note(&self, engine: Engine) {
        if self.usage.note(engine) {
            log!(DEBUG, "{} is now served by the {engine} engine", self.name);
        }
    }

    /// For tests: stalls, shortens or fails the set's system calls. Only the first one counts.
    #[cfg(feature = "internals")]
    pub fn intercept(&self, interceptor: super::Interceptor) {
        self.health.interceptor.get_or_init(|| interceptor);
    }
}

/// The version.
impl FileSet {
    fn track<T>(&self, ask: impl FnOnce(&mut Tracker, Subject) -> T) -> T {
        // A failure is kept for the next flush of a writable set, and is its writer's to report otherwise.
        let write_out = |number| drop(self.write_out(number));
        let subject = Subject {
            descriptors: &self.descriptors,
            mappings: self.mappings.as_ref(),
            write_jobs: &self.health.write_jobs,
            stored: &self.health.stored,
            write_out: &write_out,
        };
        ask(&mut self.tracker.lock(), subject)
    }

    fn write_out(&self, number: usize) -> Result<()> {
        if self.is_writable() {
            self.health.mark_unsynced(number);
            return self.sync();
        }
        let synced = self.descriptors.open(number)?.file().sync_data();
        synced.map_err(|cause| Error::os("fdatasync failed", cause))
    }

    /// The version now. It is an error if a part's file has been truncated, or has another header.
    pub fn version(&self) -> Result<Version> {
        self.track(|tracker, subject| {
            let version = tracker.refresh(subject);
            tracker.verify(subject.descriptors).map(|()| version)
        })
    }

    /// The version now, whatever has become of the files' layout.
    pub fn unverified_version(&self) -> Version {
        self.track(Tracker::refresh)
    }

    /// The version, after a wait for the clock's next tick if only that keeps it from being stable.
    pub fn settled_version(&self) -> Version {
        Backoff::SLEEP.until(LONGEST_TICK, || {
            self.track(|tracker, subject| {
                tracker.refresh(subject);
                !tracker.waits_for_tick()
            })
        });
        self.unverified_version()
    }

    /// Whether any file was shorter at the last version than when the set was opened.
    pub(super) fn has_shrunk(&self) -> bool {
        self.tracker.lock().has_shrunk(&self.descriptors)
    }

    /// Makes the version fit for a cache to rely on.
    pub fn be_strict(self: &Arc<Self>) -> StrictGuard {
        self.tracker.lock().add_dependant();
        StrictGuard(self.clone())
    }

    /// Until `end_write`, what is written to the files is taken for our own.
    pub fn begin_write(&self) {
        self.track(Tracker::begin_write);
    }

    /// Ends what `begin_write` began.
    pub fn end_write(&self) {
        self.track(Tracker::end_write);
    }
}

/// Writes and syncs.
impl FileSet {
    /// Waits for the CPU's writes that have begun, so that none lands on a later one of a GPU's.
    pub(super) fn wait_for_cpu_writes(&self, timeout: Duration) -> Result<()> {
        self.health.write_batches.wait(timeout).map_err(|error| error.context(&self.name))
    }

    /// Waits for all writes that have begun, so that none lands on a later one of the CPU's.
    pub fn wait_for_writes(&self, timeout: Duration) -> Result<()> {
        self.wait_for_cpu_writes(timeout)?;
        self.health.write_jobs.wait(timeout).map_err(|error| error.context(&self.name))
    }

    /// Moves completed writes to stable storage, however long that takes.
    pub(super) fn sync(&self) -> Result<()> {
        // Some read-only file systems refuse to sync.
        if !self.is_writable() {
            return Ok(());
        }
        if self.only_file().is_some() {
            // The file's creator may have written it too.
            self.health.mark_unsynced(0);
        }
        // A new descriptor would not learn of a failed writeback that another one has reported.
        let sync = |number: usize| match (self.descriptors.held().get(number), &self.mappings) {
            (Some(file), _) => file.sync_descriptor().sync_data(),
            (None, Some(mappings)) => mappings.sync(&self.descriptors.layout.files[number]),
            (None, None) => unreachable!("a large writable set is mapped"),
        };
        self.health.calls_in_flight.fetch_add(1, Relaxed);
        let synced = self.health.sync(sync, |number| self.descriptors.open(number));
        self.health.calls_in_flight.fetch_sub(1, Relaxed);
        synced
    }

    /// Whether every write so far has ended, and has been flushed.
    pub fn is_flushed(&self) -> bool {
        self.health.write_jobs.idle_mark().is_some() && !self.health.has_unsynced()
    }

    /// Why no sync can succeed any more, if that is so.
    pub fn loss(&self) -> Option<Error> {
        self.health.loss()
    }

    /// The cause to give for a timeout, if a call to the file system is still in flight.
    pub fn stuck_call(&self) -> Option<Error> {
        (self.health.calls_in_flight.load(Relaxed) > 0).then(health::stuck)
    }
}
