//! A bound on the queues and the rings of lists that idle drives keep, since each set takes tens of MiB.

use std::{
    collections::VecDeque,
    process,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

/// This many sets are kept at first. Each that is closed and then needed again adds one, so a program
/// that goes round many tables soon keeps them all.
const FIRST_ROOM: usize = 4;

pub trait HoldsQueues: Send + Sync {
    /// Closes its queues unless they are in use, and returns whether it now has none.
    fn close_idle_queues(&self) -> bool;
}

struct Holders {
    /// Oldest first, each with its process: a forked child must leave its parent's alone.
    list: VecDeque<(u32, Weak<dyn HoldsQueues>)>,
    room: usize,
}

static HOLDERS: Mutex<Holders> = Mutex::new(Holders { list: VecDeque::new(), room: FIRST_ROOM });

/// Records that `holder` has made queues, perhaps `again`, and closes the oldest for which there is
/// then no room.
pub fn opened(holder: Weak<dyn HoldsQueues>, again: bool) {
    let (mut holders, own) = (HOLDERS.lock(), process::id());
    holders.room += usize::from(again);
    holders.list.retain(|(process, holder)| *process == own && holder.strong_count() > 0);
    let surplus = (holders.list.len() + 1).saturating_sub(holders.room);
    let oldest: Vec<_> = holders.list.drain(..surplus).filter_map(|(_, it)| it.upgrade()).collect();
    holders.list.push_back((own, holder));
    drop(holders);
    for busy in oldest.iter().filter(|holder| !holder.close_idle_queues()) {
        HOLDERS.lock().list.push_back((own, Arc::downgrade(busy)));
    }
}
