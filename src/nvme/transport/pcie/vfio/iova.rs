//! Which addresses of an IOMMU domain are free.

use std::{collections::BTreeMap, ops::RangeInclusive};

use crate::nvme::dma::GPU_PAGE;

/// Below it lie the interrupt window and the 32-bit BARs, which older kernels do not report.
const LOWEST: u64 = 1 << 32;

pub struct IovaSpace {
    usable: Vec<RangeInclusive<u64>>,
    /// From each start to its end.
    taken: BTreeMap<u64, u64>,
}

impl IovaSpace {
    /// The space of an IOMMU that can map these ranges.
    pub fn new(mut usable: Vec<RangeInclusive<u64>>) -> Self {
        let has_high = usable.iter().any(|range| *range.end() > LOWEST);
        let lowest = if has_high { LOWEST } else { GPU_PAGE };
        usable.iter_mut().for_each(|range| *range = lowest.max(*range.start())..=*range.end());
        Self { usable, taken: BTreeMap::new() }
    }

    /// Takes the lowest run that fits. An unmapped gap follows it, so that an overrun faults.
    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        let bytes = bytes.checked_next_multiple_of(GPU_PAGE)?.checked_add(GPU_PAGE)?;
        let start = self.usable.iter().find_map(|range| {
            let mut start = range.start().checked_next_multiple_of(GPU_PAGE)?;
            for (&next, &end) in self.taken.range(start..) {
                if next - start >= bytes {
                    break;
                }
                start = end;
            }
            range.contains(&(start.checked_add(bytes)? - 1)).then_some(start)
        })?;
        self.taken.insert(start, start + bytes);
        Some(start)
    }

    pub fn give_back(&mut self, start: u64) {
        self.taken.remove(&start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_avoid_holes_and_each_other_and_are_reused() {
        let page = |index| LOWEST + index * GPU_PAGE;
        let mut space = IovaSpace::new(vec![0..=page(5) - 1, page(100)..=page(110) - 1]);
        let starts = [4096, 4096, 4096, 8 * GPU_PAGE].map(|bytes| space.take(bytes));
        assert_eq!(starts, [Some(page(0)), Some(page(2)), Some(page(100)), None]);
        space.give_back(page(0));
        assert_eq!(space.take(2 * GPU_PAGE), Some(page(102)));
        assert_eq!(space.take(GPU_PAGE), Some(page(0)));
        assert_eq!(space.take(u64::MAX), None);
    }

    #[test]
    fn a_32_bit_iommu_is_used_but_never_at_zero() {
        assert_eq!(IovaSpace::new(vec![0..=u32::MAX.into()]).take(1), Some(GPU_PAGE));
    }
}
