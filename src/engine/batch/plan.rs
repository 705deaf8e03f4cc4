//! The one decision of where a batch's rows come from, and so of which kernels it takes.
//!
//! A row has one of four places: a slot of its table's cache, a pinned page, an entry of a list, or a command.
//! The cache's kernels go first. A sort then divides the other rows between the pinned pages and the drive,
//! which is asked by list if it is files, and otherwise by command. In a batch that is too small to sort, the
//! kernel that asks the drive looks for pinned pages itself.

use super::work::Operation;

/// A smaller gather takes less time than the sort's launches.
const LEAST_SORTED: u64 = 8192;
/// Without a sort, each warp that has a list copies its pinned rows one after another.
const LEAST_SORTED_BESIDE_PINS: u64 = 2048;
/// Fewer rows than this are in one warp, where neighbours share their block's read with no sort.
const LEAST_GROUPED: u64 = 33;

/// How much of a table is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pinned {
    /// Nothing is, or can come to be while the batch may run.
    Never,
    /// Any part may be, or come to be.
    Partly,
    Wholly,
}

/// All that decides a batch's kernels.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub operation: Operation,
    /// Whether the batch moves byte ranges, and not rows. An acquire lists those itself.
    pub is_ranges: bool,
    /// Whether it is a gather through a cache.
    pub has_cache: bool,
    pub pinned: Pinned,
    /// Whether the batch is in a graph, during whose life the pins may change.
    pub is_captured: bool,
    /// Whether the drive is asked by list, and not by command.
    pub by_list: bool,
    /// Whether the rows are likely to come from a disk, and not from the page cache.
    pub expects_disk: bool,
    /// Whether several rows fit one of the drive's blocks.
    pub has_small_rows: bool,
    /// Whether lists take a share of the pinned rows too.
    pub is_divided: bool,
}

impl Plan {
    fn reads_rows(&self) -> bool {
        self.operation == Operation::Read && !self.is_ranges
    }

    /// Whether any row may be neither cached nor pinned.
    pub fn may_miss(&self) -> bool {
        match self.operation {
            Operation::Read => self.is_ranges || self.is_captured || self.pinned != Pinned::Wholly,
            Operation::Write | Operation::Acquire | Operation::Prefetch => true,
            Operation::Evict => false,
        }
    }

    /// Whether the batch needs lists or commands.
    pub fn asks_drive(&self) -> bool {
        self.may_miss() || self.is_divided
    }

    /// Whether a sort brings together the rows that share a block.
    pub fn groups_blocks(&self) -> bool {
        self.reads_rows() && self.may_miss() && self.expects_disk && self.has_small_rows
    }

    /// Whether `count` rows are sorted. A scatter is, in order to find each row's last position.
    pub fn sorts(&self, count: u64) -> bool {
        let least = match self.operation {
            Operation::Evict | Operation::Acquire | Operation::Prefetch => return false,
            Operation::Write => 2,
            Operation::Read if self.groups_blocks() => LEAST_GROUPED,
            Operation::Read if self.may_miss() && self.pinned != Pinned::Never => {
                LEAST_SORTED_BESIDE_PINS
            }
            Operation::Read => LEAST_SORTED,
        };
        !self.is_ranges && count >= least
    }

    /// Whether the pinned rows could be divided between the GPU and the lists.
    pub fn may_divide(&self) -> bool {
        let has_pinned_rows = self.reads_rows() && self.pinned != Pinned::Never;
        has_pinned_rows && self.by_list && !self.has_cache && !self.expects_disk
    }

    /// Whether a kernel of its own reads the pinned rows.
    pub fn has_in_place_kernel(&self, is_sorted: bool) -> bool {
        let is_needed = if is_sorted { !self.is_divided } else { !self.asks_drive() };
        self.reads_rows() && self.pinned != Pinned::Never && is_needed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_batch_takes_only_the_kernels_that_it_needs() {
        let gather = Plan {
            operation: Operation::Read,
            is_ranges: false,
            has_cache: false,
            pinned: Pinned::Never,
            is_captured: false,
            by_list: true,
            expects_disk: false,
            has_small_rows: true,
            is_divided: false,
        };
        let pinned = Plan { pinned: Pinned::Wholly, ..gather };
        let cases = [
            (gather, 8191, "drive"),
            (gather, 8192, "sort drive"),
            (Plan { expects_disk: true, ..gather }, 32, "drive"),
            (Plan { expects_disk: true, ..gather }, 33, "sort drive"),
            (Plan { expects_disk: true, has_small_rows: false, ..gather }, 33, "drive"),
            (Plan { pinned: Pinned::Partly, ..gather }, 16, "drive"),
            (Plan { pinned: Pinned::Partly, ..gather }, 2048, "sort in-place drive"),
            (pinned, 2048, "in-place"),
            (pinned, 8192, "sort in-place"),
            (Plan { is_divided: true, ..pinned }, 65536, "sort drive"),
            (Plan { is_captured: true, ..pinned }, 16, "drive"),
            (Plan { is_ranges: true, ..pinned }, 8192, "drive"),
            (Plan { operation: Operation::Write, ..pinned }, 1, "drive"),
            (Plan { operation: Operation::Write, ..pinned }, 2, "sort drive"),
            (Plan { operation: Operation::Evict, ..pinned }, 8192, ""),
        ];
        for (plan, count, wanted) in cases {
            let steps = [
                ("sort", plan.sorts(count)),
                ("in-place", plan.has_in_place_kernel(plan.sorts(count))),
                ("drive", plan.asks_drive()),
            ];
            let taken: Vec<_> = steps.iter().filter(|step| step.1).map(|step| step.0).collect();
            assert_eq!(taken.join(" "), wanted, "{plan:?} of {count}");
        }
    }
}
