//! A table's slots in host memory, for acquires on the CPU. They follow the rules of `slot_cache.cu`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{
    TableState,
    slot_cache::Generation,
    slot_layout::{SlotLayout, Slots, too_many_rows},
    sys,
    work::Operation,
};
use crate::{
    Result,
    engine::{
        array::ArrayCounts,
        coherence::{Coherence, Registration},
    },
    nvme::{
        dma::{HostMemory, Length},
        spec::PAGE,
        volume::{Indices, Ranges, Selection, Wanted},
    },
    system,
};

/// How often a row was wanted. The count has been halved for each period up to this one.
#[derive(Clone, Copy, Default)]
struct Uses {
    row: u64,
    count: u64,
    period: u64,
}

impl Uses {
    fn decayed(self, period: u64) -> u64 {
        self.count >> (period - self.period).min(63)
    }

    fn with_one_more(self, period: u64) -> Self {
        Self { count: self.decayed(period) + 1, period, ..self }
    }
}

#[derive(Clone, Copy)]
struct Slot {
    uses: Uses,
    /// The number of the acquire that holds it.
    held_by: u64,
    /// Whether a prefetch has counted the use of an acquire to come.
    is_prefetched: bool,
}

pub struct HostSlots {
    layout: SlotLayout,
    memory: Arc<HostMemory>,
    slots: Vec<Option<Slot>>,
    /// The slot of each row whose bytes are current.
    index: HashMap<u64, usize>,
    /// The uses of rows that were evicted, by their numbers.
    history: Vec<Uses>,
    /// The first slot of the next window.
    hand: usize,
    acquires: u64,
    pub counts: ArrayCounts,
    generation: Arc<Generation>,
    /// The generation of the rows in the index.
    indexed: u32,
    registration: Registration,
}

impl HostSlots {
    pub fn new(coherence: &Arc<Coherence>, table: &TableState) -> Result<Self> {
        let layout = SlotLayout::of(table)?;
        let capacity = Length(layout.memory.length().0.max(1)).padded(PAGE)?;
        system::check_memory(capacity)?;
        let (generation, registration) = Generation::register(coherence, table, None)?;
        Ok(Self {
            memory: Arc::new(HostMemory::anonymous(capacity)?),
            slots: vec![None; layout.count as usize],
            index: HashMap::new(),
            history: vec![Uses::default(); layout.entries as usize],
            layout,
            hand: 0,
            acquires: 0,
            counts: ArrayCounts::default(),
            indexed: generation.get(),
            generation,
            registration,
        })
    }

    pub fn slots(&self) -> Slots {
        self.layout.slots(self.memory.address(), self.memory.clone())
    }

    fn history_of(&mut self, row: u64) -> &mut Uses {
        &mut self.history[(row % self.layout.entries) as usize]
    }

    /// Empties up to `wanted` slots: those of a window that are not held, and have lately been wanted least.
    fn evict(&mut self, wanted: usize, period: u64) -> Vec<usize> {
        let (window, mut scored) = (self.layout.window(wanted as u64) as usize, Vec::new());
        for number in (self.hand..self.hand + window).map(|it| it % self.slots.len()) {
            match self.slots[number] {
                Some(slot) if slot.held_by == self.acquires => {}
                Some(slot) if self.index.get(&slot.uses.row) == Some(&number) => {
                    scored.push((1 + slot.uses.decayed(period), number));
                }
                _ => scored.push((0, number)),
            }
        }
        self.hand = (self.hand + window) % self.slots.len();
        if wanted < scored.len() {
            scored.select_nth_unstable(wanted);
            scored.truncate(wanted);
        }
        for &(score, number) in &scored {
            if let Some(Slot { uses, .. }) = self.slots[number].take().filter(|_| score > 0) {
                self.index.remove(&uses.row);
                *self.history_of(uses.row) = uses;
                self.counts.evictions += 1;
            }
        }
        scored.into_iter().map(|(_, number)| number).collect()
    }

    /// Has `read` fill each slot with its row.
    fn fill(
        &self,
        table: &TableState,
        rows: impl Iterator<Item = (u64, usize)>,
        read: impl FnOnce(&Selection) -> Result<()>,
    ) -> Result<()> {
        let (parts, mut listed) = (&self.layout.parts, Vec::<[u64; 3]>::new());
        for (row, slot) in rows {
            for (number, part) in parts.iter().enumerate() {
                let offset = match &table.stack {
                    Some(stack) => stack.offsets[row as usize * parts.len() + number],
                    None => table.rows.start_of(row),
                };
                listed.push([offset, part.bytes, part.place + slot as u64 * part.stride]);
            }
        }
        let column = |number: u64| {
            Indices::column(listed.as_ptr() as u64 + 8 * number, listed.len() as u64, 24)
        };
        let (places, capacity) = (Some(column(2)), self.memory.bytes());
        let ranges = Ranges { offsets: column(0), lengths: column(1), places, capacity };
        read(&Selection { wanted: Wanted::Ranges(ranges), memory: self.memory.address() })
    }

    /// Gives `rows` slots, as far as a prefetch finds room. `read` must read a selection of ranges.
    pub fn acquire(
        &mut self,
        table: &TableState,
        operation: Operation,
        rows: impl Iterator<Item = u64>,
        read: impl FnOnce(&Selection) -> Result<()>,
    ) -> Result<()> {
        self.registration.check()?;
        let (is_prefetched, mut seen) = (operation == Operation::Prefetch, HashSet::new());
        let mut rows = Vec::from_iter(rows.filter(|&row| seen.insert(row)));
        if !is_prefetched && rows.len() > self.slots.len() {
            return Err(too_many_rows(rows.len() as u64, self.layout.count));
        }
        let generation = self.generation.get();
        if generation != self.indexed || generation % 2 == 1 {
            self.index.clear();
            self.indexed = generation;
        }
        self.acquires += u64::from(!is_prefetched);
        let half_life = u64::from(sys::NVM_SLOT_HALF_LIFE) * self.layout.count;
        let (period, held_by) =
            ((self.counts.hits + self.counts.misses) / half_life, self.acquires);
        rows.retain(|row| {
            let Some(&number) = self.index.get(row) else { return true };
            let slot = self.slots[number].as_mut().expect("the index names only full slots");
            if !slot.is_prefetched {
                slot.uses = slot.uses.with_one_more(period);
                self.counts.hits += 1;
            }
            (slot.held_by, slot.is_prefetched) = (held_by, is_prefetched);
            false
        });
        if rows.is_empty() {
            return Ok(());
        }
        let victims = self.evict(rows.len(), period);
        let filled = rows.into_iter().zip(victims);
        self.fill(table, filled.clone(), read)?;
        for (row, number) in filled {
            let known = Some(*self.history_of(row)).filter(|uses| uses.row == row);
            let uses = known.unwrap_or(Uses { row, ..Uses::default() }).with_one_more(period);
            self.slots[number] = Some(Slot { uses, held_by, is_prefetched });
            self.index.insert(row, number);
            self.counts.misses += 1;
        }
        Ok(())
    }

    /// The slot of a row of the last acquire.
    pub fn slot_of(&self, row: u64) -> u64 {
        self.index[&row] as u64
    }
}
