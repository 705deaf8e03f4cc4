//! Which blocks of a drive are cached, and whether anyone else has changed its file.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::{Result, error, soft::file::Stamp, storage::Drive};

#[derive(Default)]
struct State {
    /// Each array's blocks, and whether it is writable.
    arrays: BTreeMap<u64, (Range<u64>, bool)>,
    last_id: u64,
    /// One for each file of the drive.
    stamps: Vec<Option<Stamp>>,
    /// How often the files were found changed by someone else.
    changes: u64,
    /// Our own writers that are at work. A file that they write is taken to have no other writer
    /// meanwhile.
    writers: u32,
}

impl State {
    fn overlaps(&self, blocks: &Range<u64>, only_writable: bool) -> bool {
        self.arrays.values().any(|(other, writable)| {
            (*writable || !only_writable)
                && other.start.max(blocks.start) < other.end.min(blocks.end)
        })
    }
}

/// The arrays of one open drive, on any GPU.
pub struct Claims {
    drive: Drive,
    state: Mutex<State>,
}

impl Claims {
    /// For a drive that has no arrays yet.
    pub fn new(drive: &Drive) -> Arc<Self> {
        let state = State { stamps: vec![None; drive.files().len()], ..State::default() };
        Arc::new(Self { drive: drive.clone(), state: Mutex::new(state) })
    }

    pub(super) fn drive(&self) -> &Drive {
        &self.drive
    }

    fn stamps(&self) -> Vec<Option<Stamp>> {
        self.drive.files().iter().map(|file| file.backing().stamp()).collect()
    }

    /// Asking for a file's times can be slow, so a drive without arrays never does.
    fn look(&self, state: &mut State) {
        if state.writers == 0 && !state.arrays.is_empty() {
            let stamps = self.stamps();
            state.changes += u64::from(stamps != state.stamps);
            state.stamps = stamps;
        }
    }

    /// Caches know nothing of each other, so blocks that one may write are in no other.
    pub(super) fn claim(self: &Arc<Self>, blocks: Range<u64>, writable: bool) -> Result<Claim> {
        self.drive.files().iter().for_each(|file| file.backing().outwait_last_write());
        let mut state = self.state.lock();
        if state.overlaps(&blocks, !writable) {
            let name = self.drive.name();
            return Err(error!(
                Invalid,
                "two arrays would share blocks of {name}, and one is writable"
            )
            .with_help("a writable array has its blocks to itself, on one GPU: close the other"));
        }
        if state.arrays.is_empty() {
            state.stamps = self.stamps();
        }
        state.last_id += 1;
        let id = state.last_id;
        state.arrays.insert(id, (blocks, writable));
        self.look(&mut state);
        Ok(Claim { claims: self.clone(), id, changes: state.changes })
    }

    /// An error if a write of these bytes would go behind a cache's back.
    pub(in crate::storage) fn check_write(&self, offset: u64, bytes: u64) -> Result<()> {
        let block = self.drive.namespace().block_bytes();
        let blocks = offset / block..offset.saturating_add(bytes).div_ceil(block);
        if bytes == 0 || !self.state.lock().overlaps(&blocks, false) {
            return Ok(());
        }
        let name = self.drive.name();
        Err(error!(
            Invalid,
            "cannot write {bytes} bytes at {offset} of {name}: an array caches them"
        )
        .with_help("close the array first, or write through it"))
    }

    /// Starts a time in which we may write the drive ourselves.
    pub(in crate::storage) fn writing(self: &Arc<Self>) -> Writing {
        let mut state = self.state.lock();
        self.look(&mut state);
        state.writers += 1;
        Writing(self.clone())
    }
}

/// See [`Claims::writing`].
pub(in crate::storage) struct Writing(Arc<Claims>);

impl Drop for Writing {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.writers -= 1;
        if state.writers > 0 {
            return;
        }
        let is_cached = !state.arrays.is_empty();
        for (file, stamp) in self.0.drive.files().iter().zip(&mut state.stamps) {
            if file.take_written() && is_cached {
                file.backing().backdate_own_write();
                *stamp = file.backing().stamp();
            }
        }
    }
}

/// One array's hold on its blocks.
pub(super) struct Claim {
    claims: Arc<Claims>,
    id: u64,
    changes: u64,
}

impl Claim {
    /// An error if someone else has changed the file since this was made.
    pub fn check(&self) -> Result<()> {
        let mut state = self.claims.state.lock();
        self.claims.look(&mut state);
        if state.changes == self.changes {
            return Ok(());
        }
        Err(error!(Invalid, "{} has changed since it was cached", self.claims.drive.name())
            .with_help("close the array or table, and open the file again"))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.state.lock().arrays.remove(&self.id);
    }
}
