//! The host's side of a queue pair's rings, and where rings can be put.

use std::{
    hint, slice,
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use zerocopy::IntoBytes;

use super::{bringup::Registers, doorbell::Doorbell};
use crate::{
    Result, error,
    nvme::{
        dma::{self, BusAddr, Contiguity, DmaMemory, Layout, Mapping, Memory},
        spec::{Command, Completion, PAGE},
    },
    wait::{self, Backoff},
};

/// A wait polls this often before it starts to back off.
const SPINS: u32 = 200;
/// Of the time between two polls, no more counts towards a timeout: the process was stopped, and a
/// software controller with it.
const LONGEST_STEP: Duration = Duration::from_millis(50);

/// The size and spacing of a row of rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingShape {
    /// Entries in each ring.
    pub entries: u32,
    /// Bytes from one ring to the next: a power of two, so that a ring crosses no boundary of its
    /// own size or larger.
    pub stride: u64,
    entry_bytes: u64,
}

impl RingShape {
    fn new(entries: u32, entry_bytes: u64) -> Self {
        let stride = (u64::from(entries) * entry_bytes).next_power_of_two().max(PAGE);
        Self { entries, stride, entry_bytes }
    }

    /// Submission rings.
    pub fn submission(entries: u32) -> Self {
        Self::new(entries, size_of::<Command>() as u64)
    }

    /// Completion rings.
    pub fn completion(entries: u32) -> Self {
        Self::new(entries, Completion::BYTES)
    }

    /// Shrinks the rings until each of `count`, from `offset` on, is contiguous on the bus. One page
    /// always is.
    #[must_use]
    pub fn fit(mut self, mapping: &Mapping, offset: u64, count: u32) -> Self {
        for start in (0..count.into()).map(|index: u64| offset + index * self.stride) {
            while !mapping.is_contiguous(start, u64::from(self.entries) * self.entry_bytes) {
                self.entries = self.entries.next_power_of_two() / 2;
            }
        }
        self
    }
}

/// A position in a ring, with the phase that an entry there has when it is new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Cursor {
    index: u32,
    /// In its place in a completion's last dword.
    phase: u32,
}

impl Cursor {
    const START: Self = Self { index: 0, phase: Completion::PHASE };

    #[inline]
    fn advance(&mut self, entries: u32) {
        self.index += 1;
        if self.index == entries {
            *self = Self { index: 0, phase: self.phase ^ Completion::PHASE };
        }
    }
}

/// A queue pair's rings. With at most `depth` commands outstanding, neither can overflow.
pub struct Rings {
    region: DmaMemory,
    /// Where the drive reads commands, if not from `region`, in which they are then only put together.
    peer_sq: Option<DmaMemory<dyn Memory>>,
    sq: *mut Command,
    cq: *const [AtomicU32; 4],
    cq_offset: u64,
    sq_entries: u32,
    cq_entries: u32,
    sq_doorbell: Doorbell,
    cq_doorbell: Doorbell,
    tail: Cursor,
    head: Cursor,
    /// Where the controller believes the tail to be.
    rung_tail: u32,
    /// How many more completions may be taken before the controller must hear of them.
    cq_slack: i32,
}

// SAFETY: the pointers lead into `region`, which it owns.
unsafe impl Send for Rings {}

impl Rings {
    /// Rings for queue pair `queue`, of these sizes or as large as is contiguous.
    pub fn allocate(
        registers: &Registers,
        queue: u16,
        sq_entries: u32,
        cq_entries: u32,
        peer_sq: Option<DmaMemory<dyn Memory>>,
    ) -> Result<Self> {
        let (sq, cq) = (RingShape::submission(sq_entries), RingShape::completion(cq_entries));
        let mut layout = Layout::default();
        layout.carve(1, sq.stride, sq.stride)?;
        let cq_offset = layout.carve(1, cq.stride, cq.stride)?.offset;
        let contiguity = if sq.stride > PAGE { Contiguity::Wanted } else { Contiguity::Any };
        let region = registers.transport.allocate(layout.length().padded(PAGE)?, contiguity)?;
        let sq_mapping = &peer_sq.as_ref().map_or(&region.mappings, |peer| &peer.mappings)[0];
        let cq_entries = cq.fit(&region.mappings[0], cq_offset, 1).entries;
        // A software controller runs admin commands in the call, and a peer's ring needs a copy first.
        let by_call = queue == 0 || peer_sq.is_some();
        let doorbell = |offset| Doorbell::new(&registers.transport, offset, by_call);
        let mut rings = Self {
            sq_entries: sq.fit(sq_mapping, 0, 1).entries.min(cq_entries),
            cq_entries,
            sq: region.memory.pointer(0, sq.stride).cast(),
            cq: region.memory.pointer(cq_offset, cq.stride).cast(),
            cq_offset,
            region,
            peer_sq,
            sq_doorbell: doorbell(registers.capabilities.sq_doorbell(queue)),
            cq_doorbell: doorbell(registers.capabilities.cq_doorbell(queue)),
            tail: Cursor::START,
            head: Cursor::START,
            rung_tail: 0,
            cq_slack: 0,
        };
        rings.clear();
        Ok(rings)
    }

    /// The entries of the submission and completion rings.
    pub fn entries(&self) -> (u32, u32) {
        (self.sq_entries, self.cq_entries)
    }

    /// Their bus addresses.
    pub fn addresses(&self) -> (BusAddr, BusAddr) {
        let sq = self.peer_sq.as_ref().map_or(&self.region.mappings, |peer| &peer.mappings);
        (sq[0].bus(0), self.region.mappings[0].bus(self.cq_offset))
    }

    pub fn depth(&self) -> u32 {
        self.sq_entries - 1
    }

    /// Makes them as new, for a controller that has forgotten them.
    pub fn clear(&mut self) {
        self.region.memory.fill(0, self.region.memory.bytes(), 0);
        (self.tail, self.head, self.rung_tail) = (Cursor::START, Cursor::START, 0);
        self.cq_slack = (self.cq_entries - self.sq_entries) as i32;
    }

    /// Writes an entry. The controller learns of it at the next `ring`.
    #[inline]
    pub fn push(&mut self, command: Command) {
        // SAFETY: a cursor stays inside its ring, and the controller has left this slot.
        unsafe { self.sq.add(self.tail.index as usize).write(command) };
        self.tail.advance(self.sq_entries);
    }

    /// Takes the next completion, if there is one.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        // SAFETY: a cursor stays inside its ring, which is aligned to a page.
        let entry = unsafe { &*self.cq.add(self.head.index as usize) };
        // One load gets id, phase and status untorn, and acquires the data and the other dwords.
        let last = entry[3].load(Ordering::Acquire);
        if (last ^ self.head.phase) & Completion::PHASE != 0 {
            return None;
        }
        // The drive wrote those before the phase, and on Arm an acquire need not cover a device.
        dma::read_barrier();
        self.head.advance(self.cq_entries);
        self.cq_slack -= 1;
        Some(Completion::decode(entry[0].load(Ordering::Relaxed), last))
    }

    /// Tells the controller of the entries that were pushed; but first, if their completions might
    /// lack room, of those that were popped.
    #[inline(always)]
    pub fn ring(&mut self) -> Result<()> {
        if self.rung_tail == self.tail.index {
            return Ok(());
        }
        if self.cq_slack >= 0 && self.sq_doorbell.try_store(self.tail.index) {
            self.rung_tail = self.tail.index;
            return Ok(());
        }
        self.ring_slowly()
    }

    #[inline(never)]
    fn ring_slowly(&mut self) -> Result<()> {
        self.copy_to_peer()?;
        if self.cq_slack < 0 {
            self.cq_slack = (self.cq_entries - self.sq_entries) as i32;
            self.cq_doorbell.ring(self.head.index);
        }
        self.rung_tail = self.tail.index;
        self.sq_doorbell.ring(self.tail.index);
        Ok(())
    }

    /// Runs the only command in flight to its end. After an error it may still be running, and the
    /// controller must be reset.
    pub fn exchange(
        &mut self,
        registers: &Registers,
        command: Command,
        timeout: Duration,
    ) -> Result<Completion> {
        self.push(command);
        self.ring()?;
        // Giving up here would leave the controller to be reset under every other queue.
        let completion =
            wait::uninterrupted(|| wait_for(|| self.pop(), || registers.check_health(), timeout))?;
        match completion.cid {
            cid if cid == command.cid => Ok(completion),
            cid => Err(error!(Controller, "the controller completed command {cid}, not ours")),
        }
    }

    fn copy_to_peer(&self) -> Result<()> {
        let Some(peer) = &self.peer_sq else { return Ok(()) };
        let (from, to) = (self.rung_tail as usize, self.tail.index as usize);
        // SAFETY: it is the whole ring, which only we write and the drive does not use.
        let ring = unsafe { slice::from_raw_parts(self.sq, self.sq_entries as usize) };
        let parts = if from < to { [from..to, 0..0] } else { [from..ring.len(), 0..to] };
        parts
            .into_iter()
            .try_for_each(|part| peer.memory.write(part.start as u64 * 64, ring[part].as_bytes()))
    }
}

/// Waits until `poll` finds a completion. It gives up early on a controller that has failed, and
/// when the caller interrupts it.
#[inline]
pub fn wait_for<T>(
    mut poll: impl FnMut() -> Option<T>,
    check_health: impl Fn() -> Result<()>,
    timeout: Duration,
) -> Result<T> {
    // Where reading the clock is slow, that alone would add to a fast command's latency.
    for _ in 0..SPINS {
        if let Some(found) = poll() {
            return Ok(found);
        }
        hint::spin_loop();
    }
    let (mut waited, mut last_poll) = (Duration::ZERO, Instant::now());
    loop {
        let now = Instant::now();
        waited += (now - std::mem::replace(&mut last_poll, now)).min(LONGEST_STEP);
        if let Some(found) = poll() {
            return Ok(found);
        }
        if waited >= Backoff::SPIN.spin.min(timeout) {
            check_health()?;
            if waited > timeout {
                return Err(error!(Timeout, "no completion within {timeout:?}"));
            }
            wait::check_interrupt()?;
        }
        Backoff::SPIN.pause(waited);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_cursor_is_its_count_modulo_the_ring(
            entries in prop_oneof![2..10u32, Just(65536), 2..65536u32],
            steps in 0..200_000u32,
        ) {
            let mut cursor = Cursor::START;
            (0..steps).for_each(|_| cursor.advance(entries));
            let expected = Cursor { index: steps % entries, phase: (1 - steps / entries % 2) << 16 };
            prop_assert_eq!(cursor, expected);
        }

        #[test]
        fn fitted_rings_are_contiguous_and_no_smaller_than_need_be(
            entries in 2..5000u32,
            count in 1..5u32,
            run_shift in 0..8u32,
        ) {
            let wanted = RingShape::submission(entries);
            // Runs of 2^run_shift pages, with a gap after each.
            let pages = (0..u64::from(count) * wanted.stride / PAGE)
                .map(|page| BusAddr((page + (page >> run_shift)) * PAGE));
            // SAFETY: no drive is given it.
            let mapping = unsafe { Mapping::new(pages.collect(), 12, Box::new(())) };
            prop_assert_eq!(wanted.fit(&mapping, 0, count).entries, entries.min(64 << run_shift));
        }
    }
}
