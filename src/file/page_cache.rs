//! The one policy for what reading adds to the page cache: single misses, whole tables, and loads.
//!
//! Misses and fills share one allowance for the whole process, which is half of the free memory.

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::ZONE;
use crate::system::{self, page_bytes};

/// A disk reads this much in order for the price of one small read.
const SMALL_READ_COST: u64 = 32 << 10;
/// About this many of the latest misses are remembered.
const RECENT_MISSES: u64 = 1 << 18;

/// The bytes that the open files of this process have chosen to add to the page cache.
static ADDED: AtomicU64 = AtomicU64::new(0);

/// What reading a file adds to the page cache. What is there already is used in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageCache {
    /// All of a table or a range that fits in memory, once that is cheaper than more small reads. Of
    /// one that does not fit, what is read until half of the free memory is used, and then what is read
    /// again.
    #[default]
    Auto,
    /// All of what fits at its first use, and otherwise whatever is read.
    Fill,
    /// Nothing, where the file system allows that.
    Bypass,
}

/// What a call is about to read.
#[derive(Clone, Debug)]
pub enum Access {
    /// All of these bytes.
    Range(Range<u64>),
    /// Some rows of a table.
    Rows {
        /// The table's bytes.
        table: Range<u64>,
        /// How many rows are wanted.
        count: u64,
        /// The size of a row.
        row_bytes: u64,
    },
}

impl Access {
    /// The bytes among which the call reads.
    pub fn bytes(&self) -> &Range<u64> {
        match self {
            Self::Range(bytes) | Self::Rows { table: bytes, .. } => bytes,
        }
    }

    /// Whether a write of these bytes must mostly read their pages first, as a read would.
    pub fn writes_parts_of_pages(&self) -> bool {
        matches!(*self, Self::Rows { row_bytes, .. } if row_bytes < 2 * page_bytes())
    }

    /// The same access, among other `bytes`.
    pub(super) fn among(&self, bytes: Range<u64>) -> Self {
        match *self {
            Self::Range(_) => Self::Range(bytes),
            Self::Rows { count, row_bytes, .. } => Self::Rows { table: bytes, count, row_bytes },
        }
    }

    pub(super) fn length(&self) -> u64 {
        self.bytes().end - self.bytes().start
    }

    pub(super) fn zones(&self) -> Range<u64> {
        self.bytes().start / ZONE..self.bytes().end.div_ceil(ZONE)
    }

    /// What the call's reads would cost the disk, in bytes of one large read. A short range counts for
    /// nothing, since filling its zones would read more than it does.
    pub(super) fn cost(&self) -> u64 {
        match *self {
            Self::Rows { count, row_bytes, .. } => {
                count.saturating_mul(row_bytes.max(SMALL_READ_COST))
            }
            Self::Range(_) if self.length() >= ZONE => self.length(),
            Self::Range(_) => 0,
        }
    }
}

impl PageCache {
    /// Whether to read all of `length` bytes now, after small reads that have cost `spent`.
    fn is_fill_due(self, spent: u64, length: u64) -> bool {
        match self {
            Self::Auto => spent >= length,
            Self::Fill => true,
            Self::Bypass => false,
        }
    }
}

#[derive(Default)]
struct Fills {
    /// The zones that have been filled.
    done: RangeSet<u64>,
    /// What small reads have cost since the last fill, in bytes of a large one.
    spent: u64,
}

/// The policy of one file set, and what it remembers.
pub struct Policy {
    pub mode: PageCache,
    /// The allowance when the first miss came. Asking again for each would cost more than the miss.
    allowance_for_misses: OnceLock<u64>,
    /// A hash of each page that has lately missed.
    recent_misses: OnceLock<Box<[AtomicU32]>>,
    fills: Mutex<Fills>,
    /// This set's part of `ADDED`.
    added: AtomicU64,
}

fn allowance() -> u64 {
    system::available_memory() / 2
}

impl Policy {
    pub fn new(mode: PageCache) -> Self {
        Self {
            mode,
            allowance_for_misses: OnceLock::new(),
            recent_misses: OnceLock::new(),
            fills: Mutex::default(),
            added: AtomicU64::new(0),
        }
    }

    /// Counts `bytes` against `allowance`, and returns whether they fit.
    fn reserve(&self, bytes: u64, allowance: u64) -> bool {
        let add = |added: u64| added.checked_add(bytes).filter(|&sum| sum <= allowance);
        let fits = ADDED.fetch_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.added.fetch_add(bytes, Relaxed);
        }
        fits
    }

    /// Whether a load reads through the page cache, where the next load then finds its bytes.
    pub fn admits_loads(&self) -> bool {
        self.mode != PageCache::Bypass
    }

    /// Records a miss of `bytes`, and returns whether their pages are worth caching. Any are, until the
    /// allowance is spent. After that they must have missed lately.
    pub fn admits_miss(&self, bytes: &Range<u64>) -> bool {
        if self.mode != PageCache::Auto {
            return self.mode == PageCache::Fill;
        }
        let page = page_bytes();
        let pages = (bytes.end - bytes.start).next_multiple_of(page);
        if self.reserve(pages, *self.allowance_for_misses.get_or_init(allowance)) {
            return true;
        }
        let recent = self
            .recent_misses
            .get_or_init(|| (0..RECENT_MISSES).map(|_| AtomicU32::new(0)).collect());
        // Fibonacci hashing. The top bits choose the entry, which holds the bottom ones.
        let hash = (bytes.start / page + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let entry = &recent[(hash >> (64 - RECENT_MISSES.ilog2())) as usize];
        entry.swap(hash as u32, Relaxed) == hash as u32
    }

    /// Records `access`, and returns whether the time has come to read all of its bytes.
    pub fn is_fill_due(&self, access: &Access) -> bool {
        let mut fills = self.fills.lock();
        fills.spent = fills.spent.saturating_add(access.cost());
        let is_due = access.cost() > 0
            && self.mode.is_fill_due(fills.spent, access.length())
            && fills.done.gaps(&access.zones()).next().is_some();
        if is_due {
            fills.spent = 0;
        }
        is_due
    }

    /// Whether a fill that is due fits the allowance. Bytes that are cached already take none of it.
    pub fn admits_fill(&self, access: &Access, is_cold: bool) -> bool {
        let fits = if is_cold {
            self.reserve(access.length(), allowance())
        } else {
            access.length() <= allowance()
        };
        if fits {
            self.fills.lock().done.insert(access.zones());
        }
        fits
    }
}

impl Drop for Policy {
    fn drop(&mut self) {
        ADDED.fetch_sub(*self.added.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fill_is_due_once_small_reads_have_cost_as_much() {
        let rows = |count| Access::Rows { table: 0..32 << 20, count, row_bytes: 512 };
        let cases = [
            (PageCache::Auto, rows(1023), false),
            (PageCache::Auto, rows(1024), true),
            (PageCache::Auto, Access::Range(0..ZONE), true),
            (PageCache::Fill, Access::Range(0..ZONE - 1), false),
            (PageCache::Fill, rows(1), true),
            (PageCache::Bypass, rows(1 << 30), false),
        ];
        for (mode, access, is_due) in cases {
            assert_eq!(Policy::new(mode).is_fill_due(&access), is_due, "{mode:?} {access:?}");
        }
    }

    #[test]
    fn past_the_allowance_a_page_must_miss_twice() {
        let policy = Policy::new(PageCache::Auto);
        policy.allowance_for_misses.set(0).unwrap();
        assert_eq!(
            [0, 1 << 20, 0].map(|at| policy.admits_miss(&(at..at + 9))),
            [false, false, true]
        );
    }
}
