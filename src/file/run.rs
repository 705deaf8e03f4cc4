//! Bytes of a drive with their place in memory, and which of them can share one read.

use std::{iter, ops::Range};

/// Bytes that follow each other both on a drive and in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// Where they start on the drive.
    pub offset: u64,
    /// How many there are.
    pub bytes: u64,
    /// Where they start in memory.
    pub address: u64,
}

impl Run {
    /// The run's bytes on the drive.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes
    }

    /// The part of the run that has these `bytes` of the drive.
    pub fn part(&self, bytes: Range<u64>) -> Self {
        let address = self.address + (bytes.start - self.offset);
        Self { offset: bytes.start, bytes: bytes.end - bytes.start, address }
    }

    /// Cuts the run into pieces. `end_of` takes the offsets of a piece's start and of the run's end, and
    /// says where that piece must end at the latest.
    pub fn cut(self, end_of: impl Fn(u64, u64) -> u64) -> impl Iterator<Item = Self> {
        let Range { mut start, end } = self.range();
        iter::from_fn(move || {
            let piece = (start < end).then(|| self.part(start..end_of(start, end).min(end)))?;
            start += piece.bytes;
            Some(piece)
        })
    }

    /// Cuts the run so that the blocks under each piece have no more than `most_bytes`.
    pub fn cut_to_blocks(self, block_bytes: u64, most_bytes: u64) -> impl Iterator<Item = Self> {
        self.cut(move |start, _| (start - start % block_bytes).saturating_add(most_bytes))
    }
}

/// Runs that one read serves.
#[derive(Debug, PartialEq, Eq)]
pub struct SharedRead<'a> {
    /// From the start of the first run to the end of the one that ends last.
    pub bytes: Range<u64>,
    /// The runs.
    pub runs: &'a [Run],
}

/// Groups `runs` whose blocks touch or overlap, as long as a group's blocks have no more than `most_bytes`.
/// The runs must be sorted by their offsets, and have been cut by [`Run::cut_to_blocks`].
pub fn share_reads(
    mut runs: &[Run],
    block_bytes: u64,
    most_bytes: u64,
) -> impl Iterator<Item = SharedRead<'_>> {
    iter::from_fn(move || {
        let mut bytes = runs.first()?.range();
        let limit = (bytes.start - bytes.start % block_bytes).saturating_add(most_bytes);
        let mut count = 1;
        for next in &runs[1..] {
            let touches = next.offset / block_bytes <= bytes.end.div_ceil(block_bytes);
            if !touches || next.range().end > limit {
                break;
            }
            bytes.end = bytes.end.max(next.range().end);
            count += 1;
        }
        Some(SharedRead { bytes, runs: runs.split_off(..count)? })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_share_a_read_while_their_blocks_touch_and_it_has_room() {
        let ranges = [10..20, 12..14, 600..610, 1536..1537, 1600..3500, 3500..3600, 3600..3601];
        let runs = ranges.map(|it| Run { offset: it.start, bytes: it.end - it.start, address: 0 });
        let reads: Vec<_> =
            share_reads(&runs, 512, 2048).map(|read| (read.bytes, read.runs.len())).collect();
        assert_eq!(reads, [(10..610, 3), (1536..3500, 2), (3500..3601, 2)]);
    }

    #[test]
    fn the_pieces_of_a_run_keep_their_places() {
        let run = Run { offset: 500, bytes: 1600, address: 9000 };
        let pieces: Vec<_> =
            run.cut_to_blocks(512, 1024).map(|it| (it.range(), it.address)).collect();
        assert_eq!(pieces, [(500..1024, 9000), (1024..2048, 9524), (2048..2100, 10548)]);
    }
}
