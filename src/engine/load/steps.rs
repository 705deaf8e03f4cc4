//! A load's ranges in the drive's order, cut into steps of one size.

use std::ops::Range;

/// The offset, length and address of a run or of its part in one step, and the number of its array.
pub type Entry = [u64; 4];

pub struct Steps {
    pub list: Vec<Entry>,
    /// Each step's entries in the list.
    pub steps: Vec<Range<usize>>,
}

pub fn bytes_of(entries: &[Entry]) -> u64 {
    entries.iter().map(|[_, bytes, ..]| bytes).sum()
}

impl Steps {
    pub fn new(mut ranges: Vec<Entry>, step_bytes: u64) -> Self {
        ranges.sort_unstable();
        let (mut list, mut steps, mut room) = (Vec::new(), Vec::<Range<usize>>::new(), 0);
        for [mut offset, mut left, mut place, array] in ranges {
            while left > 0 {
                if room == 0 {
                    steps.push(list.len()..list.len());
                    room = step_bytes;
                }
                let bytes = left.min(room);
                list.push([offset, bytes, place, array]);
                steps.last_mut().expect("one has begun").end += 1;
                (offset, place, left, room) =
                    (offset + bytes, place + bytes, left - bytes, room - bytes);
            }
        }
        Self { list, steps }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_full_and_in_the_drive_s_order() {
        let Steps { list, steps } =
            Steps::new(vec![[900, 20, 100, 0], [5, 0, 0, 1], [10, 3, 1, 2]], 10);
        assert_eq!(list, [[10, 3, 1, 2], [900, 7, 100, 0], [907, 10, 107, 0], [917, 3, 117, 0]]);
        assert_eq!(steps, [0..2, 2..3, 3..4]);
    }
}
