//! The host's side of a queue pair's rings, and where rings can be put.

use std::{
    hint,
    sync::atomic::Ordering,
    thread,
    time::{Duration, Instant},
};

use zerocopy::IntoBytes;

use super::bringup::Registers;
use crate::{
    Result,
    dma::{BusAddr, Contiguity, Layout, Mapping, Region},
    error,
    spec::{Command, Completion, PAGE},
};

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
    phase: bool,
}

impl Cursor {
    const START: Self = Self { index: 0, phase: true };

    #[inline]
    fn advance(&mut self, entries: u32) {
        self.index += 1;
        if self.index == entries {
            *self = Self { index: 0, phase: !self.phase };
        }
    }
}

/// Two rings of equal size in host memory. With fewer commands outstanding than entries, neither
/// can overflow.
pub struct Rings {
    region: Region,
    cq_offset: u64,
    entries: u32,
    queue: u16,
    tail: Cursor,
    head: Cursor,
    /// Where the controller believes them to be.
    rung_tail: u32,
    rung_head: u32,
}

impl Rings {
    /// Rings for queue pair `queue`, of `entries` or as many as are contiguous.
    pub fn allocate(registers: &Registers, queue: u16, entries: u32) -> Result<Self> {
        let (sq, cq) = (RingShape::submission(entries), RingShape::completion(entries));
        let mut layout = Layout::default();
        layout.carve(1, sq.stride, sq.stride)?;
        let cq_offset = layout.carve(1, cq.stride, cq.stride)?.offset;
        let contiguity = if sq.stride > PAGE { Contiguity::Wanted } else { Contiguity::Any };
        let region = registers.transport.allocate(layout.length().padded(PAGE)?, contiguity)?;
        let (sq, cq) = (sq.fit(&region.mapping, 0, 1), cq.fit(&region.mapping, cq_offset, 1));
        let (entries, tail, head) = (sq.entries.min(cq.entries), Cursor::START, Cursor::START);
        Ok(Self { region, cq_offset, entries, queue, tail, head, rung_tail: 0, rung_head: 0 })
    }

    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// The bus addresses of the submission and completion rings.
    pub fn addresses(&self) -> (BusAddr, BusAddr) {
        (self.region.mapping.bus(0), self.region.mapping.bus(self.cq_offset))
    }

    /// Makes them as new, for a controller that has forgotten them.
    pub fn clear(&mut self) {
        self.region.memory.fill(0, self.region.memory.bytes(), 0);
        (self.tail, self.head, self.rung_tail, self.rung_head) =
            (Cursor::START, Cursor::START, 0, 0);
    }

    /// Writes an entry. The controller learns of it at the next `ring`.
    #[inline]
    pub fn push(&mut self, command: &Command) {
        self.region.memory.write(u64::from(self.tail.index) * 64, command.as_bytes());
        self.tail.advance(self.entries);
    }

    /// Takes the next completion, if there is one.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let (memory, entry) =
            (&self.region.memory, self.cq_offset + u64::from(self.head.index) * Completion::BYTES);
        // One load gets id, phase and status untorn, and acquires the data and the other dwords.
        let last = memory.word(entry + 12).load(Ordering::Acquire);
        if Completion::phase(last) != self.head.phase {
            return None;
        }
        self.head.advance(self.entries);
        Some(Completion::decode(memory.word(entry).load(Ordering::Relaxed), last))
    }

    /// Tells the controller what has been popped and pushed: in that order, so that a new command's
    /// completion always has room.
    #[inline]
    pub fn ring(&mut self, registers: &Registers) {
        let Registers { transport, capabilities, .. } = registers;
        if std::mem::replace(&mut self.rung_head, self.head.index) != self.head.index {
            transport.write32(capabilities.cq_doorbell(self.queue), self.head.index);
        }
        if std::mem::replace(&mut self.rung_tail, self.tail.index) != self.tail.index {
            transport.write32(capabilities.sq_doorbell(self.queue), self.tail.index);
        }
    }

    /// Waits for the next completion. It gives up early on a controller that has failed.
    pub fn wait(&mut self, registers: &Registers, timeout: Duration) -> Result<Completion> {
        let start = Instant::now();
        loop {
            // Judged before the look, so that time spent descheduled is no timeout.
            let waited = start.elapsed();
            if let Some(completion) = self.pop() {
                return Ok(completion);
            }
            if waited < Duration::from_micros(20) {
                hint::spin_loop();
            } else if waited < Duration::from_millis(2) {
                thread::yield_now();
            } else {
                registers.check_health()?;
                if waited > timeout {
                    return Err(error!(Timeout, "no completion within {timeout:?}"));
                }
                thread::sleep((waited / 16).min(Duration::from_millis(5)));
            }
        }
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
            let expected = Cursor { index: steps % entries, phase: (steps / entries) % 2 == 0 };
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
            let mapping = Mapping::new(pages.collect(), 12, Box::new(()));
            prop_assert_eq!(wanted.fit(&mapping, 0, count).entries, entries.min(64 << run_shift));
        }
    }
}
