//! Which blocks of a drive are cached, and whether anyone else has changed its files.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;

use super::pins::PageTier;
use crate::{Result, error, file::FileVersion, nvme::volume::Volume};

/// Writes a writable cache's dirty lines back to the drive.
pub type WriteBack = Arc<dyn Fn() -> Result<()> + Send + Sync>;

#[derive(Default)]
struct State {
    /// Each cache's blocks, and if it is writable, the way to write it back.
    caches: BTreeMap<u64, (Range<u64>, Option<WriteBack>)>,
    last_id: u64,
    /// One for each file of the drive.
    versions: Vec<Option<FileVersion>>,
    /// How often the files were found changed by someone else.
    changes: u64,
    /// Our own writers that are at work. A file that they write is taken to have no other writer
    /// meanwhile.
    writers: u32,
    /// The blocks that each write in a CUDA graph may reach, at any time.
    replayed: BTreeMap<u64, Range<u64>>,
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

impl State {
    /// One item for each cache that holds any of `blocks`.
    fn overlapping(&self, blocks: Range<u64>) -> impl Iterator<Item = &Option<WriteBack>> {
        let found = self.caches.values().filter(move |(other, _)| overlap(other, &blocks));
        found.map(|(_, writer)| writer)
    }
}

/// The caches of one open drive, on any GPU.
pub struct RangeLocks {
    volume: Volume,
    tier: Option<Arc<PageTier>>,
    state: Mutex<State>,
}

impl RangeLocks {
    pub fn new(volume: &Volume, tier: Option<Arc<PageTier>>) -> Arc<Self> {
        Arc::new(Self { volume: volume.clone(), tier, state: Mutex::default() })
    }

    fn blocks(&self, bytes: Range<u64>) -> Range<u64> {
        let block = self.volume.block_bytes();
        if bytes.is_empty() { 0..0 } else { bytes.start / block..bytes.end.div_ceil(block) }
    }

    /// Asking for a file's times can be slow, so a drive without caches never does.
    fn notice_changes(&self, state: &mut State) {
        if state.writers == 0 && !state.caches.is_empty() {
            let versions = self.volume.contents().map(|files| files.version()).collect();
            state.changes += u64::from(versions != state.versions);
            state.versions = versions;
        }
    }

    /// Caches know nothing of each other, so blocks that one may write are in no other.
    pub fn lock(
        self: &Arc<Self>,
        blocks: Range<u64>,
        write_back: Option<WriteBack>,
    ) -> Result<RangeLock> {
        // After this wait, any further write would change the versions.
        self.volume
            .contents()
            .filter_map(|files| files.strict_version())
            .for_each(|it| _ = it.settles());
        let versions = self.volume.contents().map(|files| files.version()).collect();
        let mut state = self.state.lock();
        if state.replayed.values().any(|written| overlap(written, &blocks)) {
            return Err(error!(
                Invalid,
                "cannot cache blocks of {} that a CUDA graph writes",
                self.volume.name()
            )
            .with_help("delete the graph, and check the drive"));
        }
        if state.overlapping(blocks.clone()).any(|other| other.is_some() || write_back.is_some()) {
            let name = self.volume.name();
            return Err(error!(
                Invalid,
                "two arrays would share blocks of {name}, and one is writable"
            )
            .with_help("a writable array has its blocks to itself, on one GPU: close the other"));
        }
        if state.caches.is_empty() {
            state.versions = versions;
        }
        state.last_id += 1;
        let id = state.last_id;
        state.caches.insert(id, (blocks, write_back));
        self.notice_changes(&mut state);
        Ok(RangeLock { locks: self.clone(), id, changes: state.changes })
    }

    /// Brings these bytes of the drive up to date with every writable cache, for a read that passes
    /// them by.
    pub fn before_read(&self, bytes: Range<u64>) -> Result<()> {
        let writers: Vec<_> =
            self.state.lock().overlapping(self.blocks(bytes)).flatten().cloned().collect();
        writers.iter().try_for_each(|write_back| write_back())
    }

    /// An error if a write of these bytes would leave a cache stale. The writer keeps `own` of them up
    /// to date.
    pub fn check_write(&self, bytes: Range<u64>, own: usize) -> Result<()> {
        let (name, offset, length) = (self.volume.name(), bytes.start, bytes.end - bytes.start);
        if self.state.lock().overlapping(self.blocks(bytes)).count() <= own {
            return Ok(());
        }
        Err(error!(
            Invalid,
            "cannot write {length} bytes at {offset} of {name}: an array caches them"
        )
        .with_help("close the array first, or write through it"))
    }

    /// Until the result is dropped, changes of the files are taken for our own. `replayed` is the bytes
    /// that a graph writes, which no new cache may then hold.
    pub fn writing(self: &Arc<Self>, replayed: Option<Range<u64>>) -> Writing {
        let state = &mut *self.state.lock();
        self.notice_changes(state);
        if state.writers == 0 {
            self.tier.iter().for_each(|tier| tier.begin_writes());
        }
        (state.writers, state.last_id) = (state.writers + 1, state.last_id + 1);
        state.replayed.extend(replayed.map(|bytes| (state.last_id, self.blocks(bytes))));
        Writing { locks: self.clone(), id: state.last_id }
    }
}

/// See [`RangeLocks::writing`].
pub struct Writing {
    locks: Arc<RangeLocks>,
    id: u64,
}

impl Drop for Writing {
    fn drop(&mut self) {
        let (RangeLocks { volume, tier, .. }, state) =
            (&*self.locks, &mut *self.locks.state.lock());
        state.replayed.remove(&self.id);
        state.writers -= 1;
        let has_caches = !state.caches.is_empty();
        for (index, files) in volume.contents().enumerate().filter(|_| state.writers == 0) {
            let has_written = files.take_written();
            if has_written && (has_caches || tier.as_ref().is_some_and(|it| it.pinned_bytes() > 0))
            {
                files.settle();
            }
            if has_written && has_caches {
                state.versions[index] = files.version();
            }
            tier.iter().for_each(|tier| tier.end_writes(has_written));
        }
    }
}

/// One cache's hold on its blocks.
pub struct RangeLock {
    locks: Arc<RangeLocks>,
    id: u64,
    changes: u64,
}

impl RangeLock {
    /// An error if someone else has changed a file since this was made.
    pub fn check(&self) -> Result<()> {
        let mut state = self.locks.state.lock();
        self.locks.notice_changes(&mut state);
        if state.changes == self.changes {
            return Ok(());
        }
        Err(error!(Invalid, "{} has changed since it was cached", self.locks.volume.name())
            .with_help("close the array or table, and open the file again"))
    }
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        self.locks.state.lock().caches.remove(&self.id);
    }
}
