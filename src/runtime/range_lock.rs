//! Which blocks of a drive are cached, and whether anyone else has changed its files.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::{Result, error, soft::file::FileVersion, volume::Volume};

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
}

impl State {
    /// One item for each cache that holds any of `blocks`.
    fn overlapping(&self, blocks: Range<u64>) -> impl Iterator<Item = &Option<WriteBack>> {
        let overlaps =
            move |other: &Range<u64>| other.start.max(blocks.start) < other.end.min(blocks.end);
        self.caches.values().filter(move |(other, _)| overlaps(other)).map(|(_, writer)| writer)
    }
}

/// The caches of one open drive, on any GPU.
pub struct RangeLocks {
    volume: Volume,
    state: Mutex<State>,
}

impl RangeLocks {
    pub fn new(volume: &Volume) -> Arc<Self> {
        Arc::new(Self { volume: volume.clone(), state: Mutex::default() })
    }

    fn blocks(&self, bytes: Range<u64>) -> Range<u64> {
        let block = self.volume.block_bytes();
        if bytes.is_empty() { 0..0 } else { bytes.start / block..bytes.end.div_ceil(block) }
    }

    /// Asking for a file's times can be slow, so a drive without caches never does.
    fn notice_changes(&self, state: &mut State) {
        if state.writers == 0 && !state.caches.is_empty() {
            let versions = self.volume.files().map(|file| file.backing().version()).collect();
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
        let versions = self.volume.files().map(|file| file.backing().stable_version()).collect();
        let mut state = self.state.lock();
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

    /// An error if a write of these bytes would leave a cache stale.
    pub fn check_write(&self, bytes: Range<u64>) -> Result<()> {
        let (name, offset, length) = (self.volume.name(), bytes.start, bytes.end - bytes.start);
        if self.state.lock().overlapping(self.blocks(bytes)).next().is_none() {
            return Ok(());
        }
        Err(error!(
            Invalid,
            "cannot write {length} bytes at {offset} of {name}: an array caches them"
        )
        .with_help("close the array first, or write through it"))
    }

    /// Until the result is dropped, changes of the files are taken for our own.
    pub fn writing(self: &Arc<Self>) -> Writing {
        let mut state = self.state.lock();
        self.notice_changes(&mut state);
        state.writers += 1;
        Writing(self.clone())
    }
}

/// See [`RangeLocks::writing`].
pub struct Writing(Arc<RangeLocks>);

impl Drop for Writing {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.writers -= 1;
        for (index, file) in self.0.volume.files().enumerate() {
            if state.writers == 0 && file.take_written() && !state.caches.is_empty() {
                state.versions[index] = file.backing().stable_version();
            }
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
