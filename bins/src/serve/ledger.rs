//! Which client holds which queue pairs of a drive, and the leases on them.

use std::{
    collections::BTreeMap,
    ops::Range,
    process,
    sync::{Arc, OnceLock},
};

use nvm_gpu::{
    Result, error,
    internals::{
        dma::BusAddr,
        driver::{Controller, Namespace, QueueSet},
        spec::registers::{CSTS, csts},
        transport::shared::{
            Board, SetState,
            protocol::{ClientStatus, Export, MOST_RANGES, ServerStatus},
        },
    },
};
use parking_lot::Mutex;

/// A share is at least this, which is enough for the CPU's queue and two small sets of a GPU's.
const LEAST_SHARE: u16 = 4;

/// Ranges of LBAs, in order and apart.
#[derive(Default)]
struct Lease(Vec<Range<u64>>);

impl Lease {
    fn new(mut ranges: Vec<(u64, u64)>) -> Self {
        ranges.sort_unstable();
        let mut merged = Vec::<Range<u64>>::new();
        for (start, end) in ranges.into_iter().filter(|(start, end)| start < end) {
            match merged.last_mut() {
                Some(last) if start <= last.end => last.end = last.end.max(end),
                _ => merged.push(start..end),
            }
        }
        Self(merged)
    }

    fn overlaps(&self, blocks: &Range<u64>) -> bool {
        let first = self.0.partition_point(|range| range.end <= blocks.start);
        self.0.get(first).is_some_and(|range| range.start < blocks.end)
    }
}

/// Queue pairs that a client holds.
pub struct LentSet {
    queues: QueueSet,
    /// The entries of each SQ and each CQ.
    entries: [u32; 2],
    lease: Lease,
}

impl LentSet {
    /// Ends its DMA. A controller that has stopped would not answer, so that is reset instead.
    fn delete(&mut self) {
        let status = self.queues.controller().transport().read32(CSTS);
        if status & (csts::RDY | csts::CFS) != csts::RDY {
            self.queues.abandon();
        }
        self.queues.delete();
        self.lease = Lease::default();
    }
}

/// What one client holds.
pub struct Account {
    pid: u32,
    uid: u32,
    board: Board,
    /// By their first ids.
    sets: BTreeMap<u16, LentSet>,
}

impl Account {
    pub fn new(pid: u32, uid: u32, board: Board) -> Self {
        Self { pid, uid, board, sets: BTreeMap::new() }
    }

    fn queue_pairs(&self) -> u32 {
        self.sets.values().map(|set| set.queues.ids().len() as u32).sum()
    }

    fn set(&mut self, first: u16) -> Result<&mut LentSet> {
        let foreign = || error!(Usage, "queue {first} does not begin a set of this client's");
        self.sets.get_mut(&first).ok_or_else(foreign)
    }

    /// Returns the first of `count` new ids.
    pub fn reserve(&mut self, drive: &SharedDrive, count: u32) -> Result<u16> {
        let (name, share, held) = (drive.controller.name(), drive.share(), self.queue_pairs());
        if count == 0 || count > u32::from(share).saturating_sub(held) {
            let why = format!("a client's share of {name} is {share}, and this one has {held}");
            return Err(error!(Invalid, "cannot make {count} queue pairs: {why}")
                .with_help("use fewer queues, or give `nvm-ctl serve` a lower --clients"));
        }
        let queues = QueueSet::reserve(&drive.controller, count)
            .map_err(|error| error.with_help("`nvm-ctl list` shows who holds them"))?;
        let first = queues.first();
        self.sets.insert(first, LentSet { queues, entries: [0; 2], lease: Lease::default() });
        Ok(first)
    }

    pub fn create(&mut self, first: u16, entries: [u32; 2], rings: &[(u64, u64)]) -> Result<()> {
        self.delete(first)?;
        let set = self.set(first)?;
        let sizes = 2..=set.queues.controller().capabilities().max_entries;
        if rings.len() != set.queues.ids().len() || !entries.iter().all(|it| sizes.contains(it)) {
            return Err(error!(Usage, "the rings do not fit the set or the controller"));
        }
        let ring =
            |index: u32| (BusAddr(rings[index as usize].0), BusAddr(rings[index as usize].1));
        // SAFETY: a client is trusted with the drive's DMA, and its pins outlast its queues.
        unsafe { set.queues.create(entries[0], entries[1], ring) }?;
        set.entries = entries;
        self.board.post(first, SetState::Live);
        Ok(())
    }

    pub fn lease(&mut self, first: u16, ranges: Vec<(u64, u64)>) -> Result<()> {
        if ranges.len() > MOST_RANGES {
            return Err(error!(Usage, "a lease has at most {MOST_RANGES} ranges"));
        }
        self.set(first).map(|set| set.lease = Lease::new(ranges))
    }

    pub fn delete(&mut self, first: u16) -> Result<()> {
        self.set(first)?.delete();
        self.board.post(first, SetState::Absent);
        Ok(())
    }

    pub fn release(&mut self, first: u16) -> Result<()> {
        self.delete(first).map(|()| drop(self.sets.remove(&first)))
    }

    /// Deletes all of its queues, and keeps their ids.
    pub fn delete_all(&mut self) {
        for (&first, set) in &mut self.sets {
            set.delete();
            self.board.post(first, SetState::Absent);
        }
    }

    /// Whether `value` suits the SQ (0) or CQ (1) doorbell of a queue that it has.
    pub fn may_ring(&self, queue: u64, which: usize, value: u32) -> bool {
        let has =
            |set: &&LentSet| u32::try_from(queue).is_ok_and(|id| set.queues.ids().contains(&id));
        self.sets
            .values()
            .find(has)
            .is_some_and(|set| set.queues.is_live() && value < set.entries[which])
    }
}

/// A drive, and the accounts of its clients.
pub struct SharedDrive {
    pub controller: Arc<Controller>,
    pub export: OnceLock<Export>,
    /// How many clients get equal shares.
    clients: u16,
    /// The controller's resets that the boards show, and the accounts by connection.
    accounts: Mutex<(u64, BTreeMap<u64, Account>)>,
}

impl SharedDrive {
    pub fn new(controller: Arc<Controller>, clients: u16) -> Result<Arc<Self>> {
        // The driver then waits for their media after each reset. A client learns itself why one fails.
        for id in Namespace::active(&controller)? {
            let _ = Namespace::open(&controller, id, false);
        }
        let (export, accounts) = Default::default();
        Ok(Arc::new(Self { controller, export, clients, accounts }))
    }

    /// The most queue pairs of one client. The export has one.
    pub fn share(&self) -> u16 {
        let pairs =
            self.controller.queue_pairs().saturating_sub(self.export.get().is_some().into());
        (pairs / self.clients).max(LEAST_SHARE).min(pairs)
    }

    /// Runs `work`, and then tells the clients of any reset since the last call. No client is waited for
    /// under this lock.
    pub fn with_accounts<T>(&self, work: impl FnOnce(&mut BTreeMap<u64, Account>) -> T) -> T {
        let (posted, accounts) = &mut *self.accounts.lock();
        let (result, resets) = (work(accounts), self.controller.resets());
        if std::mem::replace(posted, resets) != resets {
            for Account { board, sets, .. } in accounts.values() {
                let lost = sets.iter().filter(|(_, set)| set.queues.state() == SetState::Reset);
                lost.for_each(|(&first, _)| board.post(first, SetState::Reset));
            }
        }
        result
    }

    /// Comes before Linux changes `blocks`. It deletes the queues that have a lease on any, so that no
    /// later read of theirs can see the change. That takes no help from their client.
    pub fn end_leases(&self, blocks: &Range<u64>) {
        self.with_accounts(|accounts| {
            for Account { board, sets, .. } in accounts.values_mut() {
                for (&first, set) in sets.iter_mut().filter(|(_, set)| set.lease.overlaps(blocks)) {
                    board.post(first, SetState::LeaseEnded);
                    set.delete();
                }
            }
        });
    }

    pub fn status(&self) -> ServerStatus {
        let describe = |account: &Account| ClientStatus {
            pid: account.pid,
            uid: account.uid,
            queue_pairs: account.queue_pairs(),
            leases: account.sets.values().filter(|set| !set.lease.0.is_empty()).count() as u32,
        };
        ServerStatus {
            drive: self.controller.name().into(),
            pid: process::id(),
            queue_pairs: self.controller.queue_pairs(),
            share: self.share(),
            resets: self.controller.resets(),
            export: self.export.get().cloned(),
            clients: self.with_accounts(|accounts| accounts.values().map(describe).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_covers_just_its_blocks_in_any_order() {
        let lease = Lease::new(vec![(20, 30), (5, 10), (22, 24), (40, 40), (9, 12)]);
        let covered = Vec::from_iter((0..50).filter(|&block| lease.overlaps(&(block..block + 1))));
        assert_eq!(covered, Vec::from_iter((5..12).chain(20..30)));
        assert!(lease.overlaps(&(0..100)) && !lease.overlaps(&(12..20)));
    }
}
