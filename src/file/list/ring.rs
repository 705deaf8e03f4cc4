//! One ring of lists: taking its posts, replying, and giving up on lists that are stuck.

use std::{
    collections::HashMap,
    mem::{self, offset_of},
    sync::{
        Arc,
        atomic::{
            AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed, SeqCst},
        },
    },
};

use parking_lot::Mutex;

use super::sys::{self, nvm_list, nvm_list_entry, nvm_list_ring};
use crate::{
    Error, Result, error,
    file::{Run, health},
    nvme::dma::HostMemory,
};

const STATE_MASK: u32 = (1 << sys::NVM_LIST_STATE_BITS) - 1;

/// Why lists have failed. A kernel learns only that one has.
#[derive(Default)]
pub struct ListFailures {
    /// The first failure of each batch, by the number that its lists carry.
    by_batch: Mutex<HashMap<u64, Error>>,
    /// Why lists were last given up on.
    abandonment: Mutex<Option<Error>>,
}

impl ListFailures {
    /// The failure of a `batch` whose kernel has reported one.
    pub fn take(&self, batch: u64) -> Error {
        let own = self.by_batch.lock().remove(&batch);
        own.or_else(|| self.abandonment.lock().clone()).unwrap_or_else(health::stuck)
    }
}

/// How long a ring has been seen to stand still.
#[derive(Default)]
struct Stall {
    progress: u32,
    ticks: u64,
}

pub struct Ring {
    pub memory: Arc<HostMemory>,
    lists: u32,
    /// Whether a graph may post to the ring at any time.
    is_in_graph: bool,
    /// The ticket of the next post to take.
    next_ticket: AtomicU32,
    started_batches: AtomicU32,
    /// Counts the system calls for its lists that have ended.
    ended_calls: AtomicU32,
    stuck_lists: AtomicU32,
    /// If its lists are writes: the count of those that are stuck, in all rings on the same files.
    stuck_writes: Option<Arc<AtomicU32>>,
    stall: Mutex<Stall>,
    failures: Arc<ListFailures>,
}

impl Ring {
    /// The size of a ring of this many lists.
    pub fn bytes_for(lists: u32) -> u64 {
        (size_of::<nvm_list_ring>() + lists as usize * size_of::<nvm_list>()) as u64
    }

    /// A ring in `memory`, which must be zeroed.
    pub fn new(
        memory: Arc<HostMemory>,
        lists: u32,
        is_in_graph: bool,
        stuck_writes: Option<Arc<AtomicU32>>,
        failures: Arc<ListFailures>,
    ) -> Self {
        assert!(lists <= sys::NVM_RING_LISTS && Self::bytes_for(lists) <= memory.bytes());
        Self {
            memory,
            lists,
            is_in_graph,
            next_ticket: AtomicU32::new(0),
            started_batches: AtomicU32::new(0),
            ended_calls: AtomicU32::new(0),
            stuck_lists: AtomicU32::new(0),
            stuck_writes,
            stall: Mutex::default(),
            failures,
        }
    }

    fn waiting(&self) -> &AtomicU32 {
        self.memory.word(offset_of!(nvm_list_ring, waiting) as u64)
    }

    fn reply(&self, number: u32) -> &AtomicU32 {
        self.memory.word(Self::bytes_for(number) + offset_of!(nvm_list, reply) as u64)
    }

    /// The number of the list that was posted with `ticket`, if one has been.
    fn post(&self, ticket: u32) -> Option<u32> {
        let place = offset_of!(nvm_list_ring, posts) as u32 + 4 * (ticket % sys::NVM_RING_LISTS);
        // Acquires the list, which its warp has released.
        let post = self.memory.word(place.into()).load(Acquire);
        let number = post ^ (ticket.wrapping_add(1) << sys::NVM_LIST_NUMBER_BITS);
        (number < self.lists).then_some(number)
    }

    /// Takes the next list that has been posted.
    pub fn take(self: &Arc<Self>) -> Option<List> {
        loop {
            let ticket = self.next_ticket.load(Relaxed);
            let number = self.post(ticket)?;
            let next = ticket.wrapping_add(1);
            if self.next_ticket.compare_exchange(ticket, next, Relaxed, Relaxed).is_ok() {
                return Some(List { ring: self.clone(), number, reply: sys::NVM_LIST_FAILED });
            }
        }
    }

    /// About how many lists have been posted and not taken, or 0 for fewer than `least`.
    pub fn backlog(&self, least: u32) -> u32 {
        let (ticket, mut backlog) = (self.next_ticket.load(Relaxed), 0);
        while self.post(ticket.wrapping_add(least.max(2 * backlog))).is_some() {
            backlog = least.max(2 * backlog);
        }
        backlog
    }

    /// Records that a batch has been put on a stream.
    pub fn start_batch(&self) {
        self.started_batches.fetch_add(1, SeqCst);
    }

    /// Whether a kernel may post to the ring, or has a post there that must be taken.
    pub fn is_in_use(&self) -> bool {
        let ended = self.memory.word(offset_of!(nvm_list_ring, ended_batches) as u64);
        self.is_in_graph
            || self.started_batches.load(SeqCst) != ended.load(Relaxed)
            || self.has_stuck_lists()
    }

    pub fn waits_for_disk(&self) -> bool {
        self.waiting().load(Relaxed) > 0
    }

    pub fn has_stuck_lists(&self) -> bool {
        self.stuck_lists.load(SeqCst) > 0
    }

    /// A number that changes whenever a batch starts, a list is taken, or a system call for one ends.
    pub fn progress(&self) -> u32 {
        let counts = [&self.started_batches, &self.next_ticket, &self.ended_calls];
        counts.iter().fold(0, |sum, count| sum.wrapping_add(count.load(Relaxed)))
    }

    /// Counts one tick of the supervisor's, and returns for how many the ring has had lists out and has served
    /// none. A process that is stopped has no ticks, and so no timeouts.
    pub fn count_stall(&self) -> u64 {
        let is_out = |number| {
            matches!(self.reply(number).load(Relaxed), sys::NVM_LIST_POSTED | sys::NVM_LIST_WAITING)
        };
        let progress = self.next_ticket.load(Relaxed).wrapping_add(self.ended_calls.load(Relaxed));
        let stall = &mut *self.stall.lock();
        let is_still = mem::replace(&mut stall.progress, progress) == progress;
        stall.ticks = if is_still && (0..self.lists).any(is_out) { stall.ticks + 1 } else { 0 };
        stall.ticks
    }

    fn count_stuck(&self, change: i32) {
        for count in self.stuck_writes.as_deref().into_iter().chain([&self.stuck_lists]) {
            count.fetch_add(change as u32, SeqCst);
        }
    }

    /// Ends the kernel's wait for every list that is out, for this `reason`.
    pub fn abandon(self: &Arc<Self>, reason: &Error) {
        *self.failures.abandonment.lock() = Some(reason.clone());
        // The lists that no thread has taken fail as they are dropped.
        while self.take().is_some() {}
        for number in 0..self.lists {
            let give_up = |reply| {
                matches!(reply, sys::NVM_LIST_POSTED | sys::NVM_LIST_WAITING)
                    .then_some(sys::NVM_LIST_STUCK)
            };
            if give_up(self.reply(number).load(Relaxed)).is_none() {
                continue;
            }
            // The count comes first, so that no later write can start before it shows.
            self.count_stuck(1);
            match self.reply(number).fetch_update(SeqCst, SeqCst, give_up) {
                Ok(sys::NVM_LIST_WAITING) => _ = self.waiting().fetch_sub(1, SeqCst),
                Ok(_) => {}
                Err(_) => self.count_stuck(-1),
            }
        }
    }
}

/// A list that a thread has taken. Dropping it gives it back to its warp, as a failure unless it has been
/// ended otherwise.
pub struct List {
    pub ring: Arc<Ring>,
    number: u32,
    reply: u32,
}

impl List {
    fn field(&self, offset: usize, bytes: usize) -> *mut u8 {
        self.ring.memory.pointer(Ring::bytes_for(self.number) + offset as u64, bytes as u64)
    }

    /// Adds the list's entries to `runs`, each with the address of its data. It is an error if any is outside
    /// that data, or a drive of `size` bytes.
    pub fn read_entries(&self, size: u64, runs: &mut Vec<Run>) -> Result<()> {
        let (capacity, entry_bytes) = (sys::NVM_LIST_BYTES as usize, size_of::<nvm_list_entry>());
        // SAFETY: `field` checks the range, which is aligned, and the list is ours until it is dropped.
        let count = unsafe { self.field(offset_of!(nvm_list, count), 4).cast::<u32>().read() };
        let count = count.min(sys::NVM_LIST_ENTRIES) as usize;
        let entries = self.field(offset_of!(nvm_list, entries), count * entry_bytes);
        let data = self.field(offset_of!(nvm_list, data), capacity) as u64;
        for index in 0..count {
            // SAFETY: as above. Each entry is read once, so what is checked is what is used.
            let entry = unsafe { entries.cast::<nvm_list_entry>().add(index).read_volatile() };
            let (position, bytes) = (u64::from(entry.position), u64::from(entry.bytes));
            if bytes == 0
                || position + bytes > capacity as u64
                || entry.offset.saturating_add(bytes) > size
            {
                return Err(error!(Gpu, "a batch asked for bytes that are not on the drive")
                    .with_help("leave its indices as they are until it has ended"));
            }
            runs.push(Run { offset: entry.offset, bytes, address: data + position });
        }
        Ok(())
    }

    /// Whether the list's warp wants to leave the GPU before the entries have been looked at.
    pub fn expects_disk(&self) -> bool {
        // SAFETY: as in `read_entries`.
        unsafe { self.field(offset_of!(nvm_list, expects_disk), 4).cast::<u32>().read() != 0 }
    }

    /// Whether the host has given up on the list.
    pub fn is_abandoned(&self) -> bool {
        self.ring.reply(self.number).load(Relaxed) == sys::NVM_LIST_STUCK
    }

    /// Tells the list's warp that it need not stay on the GPU for the reply. A second call changes nothing.
    pub fn wait_for_disk(&self) {
        // The count must be up before the warp can leave, or its stream would not wait.
        self.ring.waiting().fetch_add(1, SeqCst);
        let (reply, posted) = (self.ring.reply(self.number), sys::NVM_LIST_POSTED);
        if reply.compare_exchange(posted, sys::NVM_LIST_WAITING, SeqCst, SeqCst).is_err() {
            self.ring.waiting().fetch_sub(1, SeqCst);
        }
    }

    /// Records that one system call for the list has ended.
    pub fn note_ended_call(&self) {
        self.ring.ended_calls.fetch_add(1, Relaxed);
    }

    /// Gives the list back. A success has the bytes that took a system call.
    pub fn end(mut self, result: Result<u64>) {
        match result {
            Ok(bytes) => {
                self.reply = sys::NVM_LIST_DONE | (bytes as u32) << sys::NVM_LIST_STATE_BITS
            }
            Err(error) if !self.is_abandoned() => {
                // SAFETY: as in `read_entries`.
                let batch =
                    unsafe { self.field(offset_of!(nvm_list, batch), 8).cast::<u64>().read() };
                self.ring.failures.by_batch.lock().entry(batch).or_insert(error);
            }
            Err(_) => {}
        }
    }
}

impl Drop for List {
    fn drop(&mut self) {
        let answer = |before| {
            Some(if before == sys::NVM_LIST_STUCK { sys::NVM_LIST_FAILED } else { self.reply })
        };
        // Releases the data of a read to the warp, and that of a write for the warp to replace.
        let before = self.ring.reply(self.number).fetch_update(AcqRel, Acquire, answer);
        match before.unwrap_or_else(|before| before) & STATE_MASK {
            // The stream goes on at a count of zero, so that comes after the reply.
            sys::NVM_LIST_WAITING => _ = self.ring.waiting().fetch_sub(1, SeqCst),
            sys::NVM_LIST_STUCK => self.ring.count_stuck(-1),
            _ => {}
        }
    }
}
