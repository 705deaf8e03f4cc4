//! The one decision of where a batch's rows come from, and so of which kernels it takes.
//!
//! A row has one of three places: a slot of its table's cache, a pinned page, or a command. The cache's
//! kernels go first. A sort then divides the other rows between the pinned pages and the commands. In a
//! batch that is too small to sort, the kernel of the commands looks for pinned pages itself.

use super::work::Operation;

/// A smaller gather takes less time than the sort's launches.
const LEAST_SORTED: u64 = 8192;

/// How much of a table is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pinned {
    /// Nothing of its drive may be.
    Never,
    /// Any part may be, or come to be.
    Partly,
    Wholly,
}

/// All that decides a batch's kernels.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub operation: Operation,
    /// Whether the batch is of byte ranges, and not of rows.
    pub is_ranges: bool,
    pub has_cache: bool,
    pub pinned: Pinned,
    /// Whether the batch is in a graph, during whose life the pins may change.
    pub is_captured: bool,
}

impl Plan {
    /// Whether any row may need a command, and so queues.
    pub fn has_commands(&self) -> bool {
        match self.operation {
            Operation::Read => self.is_ranges || self.is_captured || self.pinned != Pinned::Wholly,
            Operation::Write => true,
            Operation::Evict => false,
        }
    }

    /// Whether `count` rows are sorted. A scatter is, in order to find each row's last position.
    pub fn sorts(&self, count: u64) -> bool {
        match self.operation {
            Operation::Read => !self.is_ranges && count >= LEAST_SORTED,
            Operation::Write => !self.is_ranges && count > 1,
            Operation::Evict => false,
        }
    }

    /// Whether a kernel of its own reads the pinned rows.
    pub fn has_in_place_kernel(&self, is_sorted: bool) -> bool {
        let reads_rows = self.operation == Operation::Read && !self.is_ranges;
        reads_rows && self.pinned != Pinned::Never && (is_sorted || !self.has_commands())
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
        };
        let pinned = Plan { pinned: Pinned::Wholly, ..gather };
        let cases = [
            (gather, 16, "commands"),
            (gather, 8192, "sort commands"),
            (Plan { pinned: Pinned::Partly, ..gather }, 16, "commands"),
            (Plan { pinned: Pinned::Partly, ..gather }, 8192, "sort in-place commands"),
            (pinned, 16, "in-place"),
            (pinned, 8192, "sort in-place"),
            (Plan { is_captured: true, ..pinned }, 16, "commands"),
            (Plan { is_ranges: true, ..pinned }, 8192, "commands"),
            (Plan { operation: Operation::Write, ..pinned }, 1, "commands"),
            (Plan { operation: Operation::Write, ..pinned }, 2, "sort commands"),
            (Plan { operation: Operation::Evict, ..pinned }, 8192, ""),
        ];
        for (plan, count, wanted) in cases {
            let steps = [
                ("sort", plan.sorts(count)),
                ("in-place", plan.has_in_place_kernel(plan.sorts(count))),
                ("commands", plan.has_commands()),
            ];
            let taken: Vec<_> = steps.iter().filter(|step| step.1).map(|step| step.0).collect();
            assert_eq!(taken.join(" "), wanted, "{plan:?} of {count}");
        }
    }
}
