//! Keeping every copy of a drive's bytes true: tables' caches, arrays' lines, and pinned pages.
//!
//! Two things make a copy old. One is a write of ours, which takes a [`WriteGuard`] on its range. The other
//! is anyone else's, which shows in the files' version. Either way the copy is *barred* while the write may
//! be under way, and its *stale* range is taken out before it is used again:
//!
//! - A table's cache is suspended at once, since a graph may use it with no call.
//! - An array discards its clean lines as its next launch begins.
//! - Pins see our own writes, which are buffered. Anyone else's withdraws them.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::failure::FailedWrites;
use crate::{
    Error, Result, error,
    file::{Change, PinnedView, Pins, Stability, StrictGuard, Version, Warmer},
    nvme::volume::Storage,
};

/// How soon a change of a file reaches the replays of a graph.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Writes a writable array's dirty lines back to the drive.
pub type WriteBack = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// The host's control of a table's cache. Both calls work beside running gathers.
pub trait Suspend: Send + Sync {
    /// Has later gathers neither use the cache nor add to it.
    fn suspend(&self) -> Result<()>;

    /// Takes out the rows that have any of the `stale` bytes, and has gathers use the cache again.
    fn resume(&self, stale: &Range<u64>) -> Result<()>;
}

/// The two kinds of cache in GPU memory.
pub enum CacheKind {
    /// A table's cache. Its `context` is that whose scatters take their rows out of it, if any do.
    Rows { table: u64, context: Option<u64>, control: Arc<dyn Suspend> },
    /// An array. Only a writable one has lines to write back.
    Lines { write_back: Option<WriteBack> },
}

impl CacheKind {
    fn write_back(&self) -> Option<&WriteBack> {
        match self {
            Self::Lines { write_back } => write_back.as_ref(),
            Self::Rows { .. } => None,
        }
    }
}

struct Cache {
    kind: CacheKind,
    /// Whole blocks.
    bytes: Range<u64>,
    /// The version that the cache was last brought in line with.
    version: Version,
    stale: Option<Range<u64>>,
    is_barred: bool,
    is_suspended: bool,
}

/// Who makes a write.
#[derive(Clone, Copy)]
pub enum Writer {
    /// A call on a table. The table's cache in `context` takes the rows out by itself.
    Table { id: u64, context: Option<u64> },
    /// A call on the drive, such as an NVMe command.
    Drive,
    /// A program's own kernels, whose writes we cannot see. Arrays' lines are theirs to keep true.
    Kernels,
}

/// One write.
pub struct Write {
    pub writer: Writer,
    /// The bytes that the writer may reach, in which only its own table may have a cache.
    pub reach: Range<u64>,
    /// The bytes that it changes, as far as the host can tell.
    pub bytes: Range<u64>,
    /// Whether it is in a CUDA graph, and so may happen at any time.
    pub is_replayed: bool,
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

impl Write {
    fn is_refused_by(&self, cache: &Cache) -> bool {
        let is_foreign = match (self.writer, &cache.kind) {
            (Writer::Kernels, _) => false,
            (Writer::Table { id, .. }, CacheKind::Rows { table, .. }) => id != *table,
            _ => true,
        };
        is_foreign && overlap(&self.reach, &cache.bytes)
    }

    fn bars(&self, cache: &Cache) -> bool {
        let keeps_cache_true = match (self.writer, &cache.kind) {
            (Writer::Kernels, CacheKind::Lines { .. }) => true,
            (Writer::Table { id, context: own }, CacheKind::Rows { table, context, .. }) => {
                id == *table && own.is_some() && own == *context
            }
            _ => false,
        };
        !keeps_cache_true && overlap(&self.bytes, &cache.bytes)
    }
}

impl Cache {
    fn add_stale(&mut self, bytes: &Range<u64>) {
        let stale = self.stale.get_or_insert_with(|| bytes.clone());
        *stale = stale.start.min(bytes.start)..stale.end.max(bytes.end);
    }

    /// Notes what `version` and the `writes` under way mean for this cache.
    fn assess<'a>(&mut self, version: Version, writes: impl Iterator<Item = &'a Write>) {
        self.is_barred = version.stability != Stability::Stable;
        if self.is_barred || version.since(&self.version) != Change::Same {
            self.add_stale(&EVERYTHING);
        }
        self.version = version;
        for write in writes {
            if write.bars(self) {
                self.is_barred = true;
                self.add_stale(&write.bytes);
            }
        }
    }

    /// Suspends or resumes a table's cache, as `assess` has found. After a failure the next call tries again.
    fn apply(&mut self) -> Result<()> {
        let (CacheKind::Rows { control, .. }, Some(stale)) = (&self.kind, &self.stale) else {
            return Ok(());
        };
        if !self.is_suspended {
            control.suspend()?;
            self.is_suspended = true;
        }
        if !self.is_barred {
            control.resume(stale)?;
            (self.stale, self.is_suspended) = (None, false);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Registry {
    caches: BTreeMap<u64, Cache>,
    writes: BTreeMap<u64, Write>,
    last_id: u64,
    watcher: Weak<Watcher>,
}

/// The copies of one open drive's bytes, on any GPU, and the writes under way.
pub struct Coherence {
    /// What fills and pins the page cache, if the drive is files.
    pub warmer: Option<Warmer>,
    pub storage: Arc<Storage>,
    pub failed_writes: Arc<FailedWrites>,
    registry: Mutex<Registry>,
}

impl Coherence {
    pub fn new(storage: Arc<Storage>, warmer: Option<Warmer>) -> Arc<Self> {
        Arc::new(Self {
            warmer,
            storage,
            failed_writes: Arc::default(),
            registry: Mutex::default(),
        })
    }

    /// The pins, if any were asked for.
    pub fn pins(&self) -> Option<&Pins> {
        self.warmer.as_ref()?.pins()
    }

    /// Asks for the files' version, and brings every copy in line with it. Each call begins with this.
    pub fn refresh(&self) -> Result<Version> {
        // The version is taken under the lock, so that no copy sees an earlier one after a later one.
        let mut registry = self.registry.lock();
        let version = self.storage.version()?;
        self.reconcile(&mut registry, version).map(|()| version)
    }

    /// Refreshes whatever has become of the files' layout, which is the next call's to report.
    pub fn refresh_unverified(&self) -> Result<Version> {
        let mut registry = self.registry.lock();
        let version = self.storage.unverified_version();
        self.reconcile(&mut registry, version).map(|()| version)
    }

    fn reconcile(&self, registry: &mut Registry, version: Version) -> Result<()> {
        let mut result = self.pins().map_or(Ok(()), |pins| pins.notice(version));
        for cache in registry.caches.values_mut() {
            cache.assess(version, registry.writes.values());
            result = result.and(cache.apply());
        }
        result
    }

    /// Reconciles for a change of the registry itself, which must work whatever the files' layout is now.
    fn reconcile_now(&self, registry: &mut Registry) -> Result<()> {
        if registry.caches.is_empty() && self.pins().is_none() {
            return Ok(());
        }
        self.reconcile(registry, self.storage.unverified_version())
    }

    fn whole_blocks(&self, bytes: &Range<u64>) -> Range<u64> {
        let block = self.storage.block_bytes();
        if bytes.is_empty() {
            0..0
        } else {
            bytes.start / block * block..bytes.end.next_multiple_of(block)
        }
    }

    /// Enters a new cache of `bytes`. Caches know nothing of each other, so blocks that one may write are in
    /// no other.
    pub fn register(self: &Arc<Self>, bytes: &Range<u64>, kind: CacheKind) -> Result<Registration> {
        let (name, bytes) = (self.storage.name(), self.whole_blocks(bytes));
        let strict: Vec<_> =
            self.storage.file_sets().iter().map(|files| files.be_strict()).collect();
        for files in self.storage.file_sets() {
            // A file that has only just been written need not start the cache off barred.
            files.settled_version();
        }
        let mut registry = self.registry.lock();
        if registry.writes.values().any(|write| write.is_replayed && overlap(&write.reach, &bytes))
        {
            return Err(error!(Invalid, "cannot cache blocks of {name} that a CUDA graph writes")
                .with_help("delete the graph, and check the drive"));
        }
        let conflicts = |other: &Cache| {
            overlap(&other.bytes, &bytes) && kind.write_back().or(other.kind.write_back()).is_some()
        };
        if registry.caches.values().any(conflicts) {
            return Err(error!(
                Invalid,
                "two arrays would share blocks of {name}, and one is writable"
            )
            .with_help("a writable array has its blocks to itself, on one GPU: close the other"));
        }
        registry.last_id += 1;
        let (id, version) = (registry.last_id, self.storage.unverified_version());
        let cache =
            Cache { kind, bytes, version, stale: None, is_barred: false, is_suspended: false };
        registry.caches.insert(id, cache);
        let reconciled = self.reconcile(&mut registry, version);
        drop(registry);
        let registration =
            Registration { coherence: self.clone(), id, first_version: version, _strict: strict };
        reconciled.map(|()| registration)
    }

    /// Brings `bytes` of the drive up to date with every writable array, for a read that passes them by.
    pub fn before_read(&self, bytes: &Range<u64>) -> Result<()> {
        let registry = self.registry.lock();
        let caches = registry.caches.values().filter(|cache| overlap(&cache.bytes, bytes));
        let write_backs: Vec<_> =
            caches.filter_map(|cache| cache.kind.write_back().cloned()).collect();
        drop(registry);
        write_backs.iter().try_for_each(|write_back| write_back())
    }

    /// Begins `write`, which lasts until the result is dropped. It is refused if it may reach bytes that an
    /// array or another table caches.
    pub fn begin_write(self: &Arc<Self>, write: Write) -> Result<WriteGuard> {
        if let Some(files) = self.storage.files() {
            files.wait_for_late_writes(self.storage.timeout())?;
        }
        let mut registry = self.registry.lock();
        if registry.caches.values().any(|cache| write.is_refused_by(cache)) {
            let (name, offset, length) =
                (self.storage.name(), write.reach.start, write.reach.end - write.reach.start);
            return Err(error!(
                Invalid,
                "cannot write {length} bytes at {offset} of {name}: an array caches them"
            )
            .with_help("close the array first, or write through it"));
        }
        self.storage.file_sets().iter().for_each(|files| files.begin_write());
        registry.last_id += 1;
        let id = registry.last_id;
        registry.writes.insert(id, write);
        let reconciled = self.reconcile_now(&mut registry);
        drop(registry);
        let guard = WriteGuard { coherence: self.clone(), id };
        reconciled.map(|()| guard)
    }

    /// For a call that is being captured into a graph at `version`. Until the result is dropped, a thread
    /// asks for the version in the replays' place.
    pub fn watch(
        self: &Arc<Self>,
        version: Version,
        view: Option<PinnedView>,
    ) -> Result<GraphWatch> {
        let mut registry = self.registry.lock();
        let watcher = match registry.watcher.upgrade() {
            Some(watcher) => watcher,
            None => {
                let watcher = Arc::new(Watcher(self.clone()));
                registry.watcher = Arc::downgrade(&watcher);
                if !self.storage.file_sets().is_empty() {
                    Watcher::start(registry.watcher.clone())?;
                }
                watcher
            }
        };
        Ok(GraphWatch { watcher, version, view })
    }
}

/// A write that is under way.
pub struct WriteGuard {
    coherence: Arc<Coherence>,
    id: u64,
}

impl Drop for WriteGuard {
    fn drop(&mut self) {
        let (coherence, mut registry) = (&self.coherence, self.coherence.registry.lock());
        coherence.storage.file_sets().iter().for_each(|files| files.end_write());
        registry.writes.remove(&self.id);
        // A cache that cannot resume stays suspended, and the next call returns the cause.
        let _ = coherence.reconcile_now(&mut registry);
    }
}

/// One cache's entry.
pub struct Registration {
    coherence: Arc<Coherence>,
    id: u64,
    first_version: Version,
    _strict: Vec<StrictGuard>,
}

impl Registration {
    fn with_cache<T>(&self, ask: impl FnOnce(&mut Cache) -> T) -> T {
        ask(self.coherence.registry.lock().caches.get_mut(&self.id).expect("it is registered"))
    }

    /// After `refresh`: an error if someone else has written the files since the cache was made.
    pub fn check(&self) -> Result<()> {
        if self.with_cache(|cache| cache.version.since(&self.first_version)) != Change::Rewritten {
            return Ok(());
        }
        Err(error!(Invalid, "{} has changed since it was cached", self.coherence.storage.name())
            .with_help("close the array or table, and open the file again"))
    }

    /// Whether the cache is not used, since a write could go unnoticed.
    pub fn is_unstable(&self) -> bool {
        self.with_cache(|cache| cache.version.stability != Stability::Stable)
    }

    /// Whether an array may have old lines.
    pub fn is_stale(&self) -> bool {
        self.with_cache(|cache| cache.stale.is_some())
    }

    /// Records that an array is about to discard its clean lines.
    pub fn mark_fresh(&self) {
        self.with_cache(|cache| cache.stale.take_if(|_| !cache.is_barred));
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let cache = self.coherence.registry.lock().caches.remove(&self.id);
        // Freeing its memory waits for the GPU, which must not happen under the lock.
        drop(cache);
    }
}

/// Keeps the thread running that refreshes a drive for its graphs.
struct Watcher(Arc<Coherence>);

impl Watcher {
    fn start(watcher: Weak<Self>) -> Result<()> {
        let watch = move || {
            while let Some(watcher) = watcher.upgrade() {
                // The next `check` meets the same error.
                let _ = watcher.0.refresh_unverified();
                drop(watcher);
                thread::sleep(WATCH_INTERVAL);
            }
        };
        let started = thread::Builder::new().name("nvm-watch".into()).spawn(watch);
        started
            .map(drop)
            .map_err(|cause| Error::os("cannot start the thread that watches files", cause))
    }
}

/// What one call in a graph knows of the files.
pub struct GraphWatch {
    watcher: Arc<Watcher>,
    /// The version at the capture, or at the last check.
    version: Version,
    /// Keeps the pins that replays may be reading.
    view: Option<PinnedView>,
}

impl GraphWatch {
    /// The watch for the replays after `version`, which `refresh` has just given. It must be made before
    /// the wait for the earlier replays, and replace this one after that wait.
    pub fn renewed(&self, version: Version) -> Self {
        let pins = self.watcher.0.pins().filter(|_| self.view.is_some());
        Self { watcher: self.watcher.clone(), version, view: pins.map(|pins| pins.view(&(0..0))) }
    }

    /// An error if replays between this watch and the `later` one may have read old bytes. `has_cache` says
    /// whether they read through a cache.
    pub fn check(&self, later: &Self, has_cache: bool) -> Result<()> {
        match later.version.since(&self.version) {
            Change::Same => Ok(()),
            Change::Possible if !has_cache && self.view.is_none() => Ok(()),
            _ => Err(changed_under_graph(self.watcher.0.storage.name())),
        }
    }
}

/// The error for replays that may have missed a change of the file `name`.
pub fn changed_under_graph(name: &str) -> Error {
    error!(Invalid, "{name} has changed, so replays just after that may have read its old bytes")
        .with_help("further replays read the new ones")
}
