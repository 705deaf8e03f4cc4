//! A load's pieces in the drive's order, cut into steps of one size.

use std::ops::Range;

use zerocopy::{Immutable, IntoBytes};

/// A run of one array, or the part of it that is in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoBytes, Immutable)]
#[repr(C)]
pub struct Piece {
    /// Where the piece starts on the drive.
    pub offset: u64,
    pub bytes: u64,
    /// Where the piece goes.
    pub place: u64,
    /// The number of the piece's array.
    pub array: u64,
}

pub struct Steps {
    pub pieces: Vec<Piece>,
    /// Each step's part of `pieces`.
    pub steps: Vec<Range<usize>>,
}

pub fn bytes_of(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.bytes).sum()
}

impl Steps {
    pub fn new(mut runs: Vec<Piece>, step_bytes: u64) -> Self {
        runs.sort_unstable();
        let (mut pieces, mut steps, mut room) = (Vec::new(), Vec::<Range<usize>>::new(), 0);
        for mut left in runs {
            while left.bytes > 0 {
                if room == 0 {
                    steps.push(pieces.len()..pieces.len());
                    room = step_bytes;
                }
                let bytes = left.bytes.min(room);
                pieces.push(Piece { bytes, ..left });
                steps.last_mut().expect("one has begun").end += 1;
                left.offset += bytes;
                left.place += bytes;
                left.bytes -= bytes;
                room -= bytes;
            }
        }
        Self { pieces, steps }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_full_and_in_the_drive_s_order() {
        let piece = |[offset, bytes, place, array]: [u64; 4]| Piece { offset, bytes, place, array };
        let runs = [[900, 20, 100, 0], [5, 0, 0, 1], [10, 3, 1, 2]].map(piece);
        let Steps { pieces, steps } = Steps::new(runs.into(), 10);
        let wanted = [[10, 3, 1, 2], [900, 7, 100, 0], [907, 10, 107, 0], [917, 3, 117, 0]];
        assert_eq!(pieces, wanted.map(piece));
        assert_eq!(steps, [0..2, 2..3, 3..4]);
    }
}
