//! Turning a selection in host memory into runs, a few at a time. Consecutive indices become one run.

use std::ops::Range;

use super::{Indices, Ranges, Rows, Selection, Wanted, bad_index};
use crate::{Result, file::Run, wait};

/// The most runs in one chunk, which then stays in the CPU's nearest cache.
const CHUNK_RUNS: usize = 1024;
/// The most bytes in one chunk. An interrupt is noticed between two.
const CHUNK_BYTES: u64 = 4 << 20;

/// What is done with the places of the padding index.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Padding {
    Zeroed,
    Skipped,
}

/// Collects runs, and hands each chunk of them to `each`.
struct Chunks<F> {
    runs: Vec<Run>,
    bytes: u64,
    each: F,
}

impl<F: FnMut(&[Run]) -> Result<()>> Chunks<F> {
    #[inline]
    fn push(&mut self, run: Run) -> Result<()> {
        if self.runs.len() == CHUNK_RUNS || self.bytes + run.bytes > CHUNK_BYTES {
            return self.push_after_chunk(run);
        }
        if run.bytes > 0 {
            self.runs.push(run);
            self.bytes += run.bytes;
        }
        Ok(())
    }

    #[inline(never)]
    fn push_after_chunk(&mut self, run: Run) -> Result<()> {
        for piece in run.cut(|start, _| start.saturating_add(CHUNK_BYTES)) {
            self.hand_over()?;
            wait::check_interrupt()?;
            self.runs.push(piece);
            self.bytes = piece.bytes;
        }
        Ok(())
    }

    fn hand_over(&mut self) -> Result<()> {
        if !self.runs.is_empty() {
            (self.each)(&self.runs)?;
        }
        self.runs.clear();
        Ok(())
    }

    /// # Safety
    /// The indices must be in host memory and have `BYTES` each. To be zeroed, each place must be writable.
    unsafe fn push_rows<const BYTES: u32>(
        &mut self,
        rows: &Rows,
        indices: Indices,
        (memory, stride): (u64, u64),
        padding: Padding,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and each position below is less than the count.
        let load = |position| unsafe { indices.load_sized::<BYTES>(position) };
        let (padding_index, mut position) = (indices.padding.map(|index| index as u64), 0);
        while position < indices.count {
            let (row, address) = (load(position), memory.wrapping_add(position * stride));
            if Some(row) == padding_index {
                if padding == Padding::Zeroed {
                    // SAFETY: the caller vouches for the place.
                    unsafe { (address as *mut u8).write_bytes(0, rows.row_bytes as usize) };
                }
                position += 1;
                continue;
            }
            if row >= rows.count {
                return Err(bad_index(indices.value(row), position, rows.count));
            }
            let (left, mut length) = (indices.count - position, 1);
            if stride == rows.row_bytes && left > 1 && load(position + 1) == row + 1 {
                let end = padding_index.filter(|&index| index > row).unwrap_or(u64::MAX);
                let most = left.min(rows.end_of_shard(row).min(end) - row);
                // SAFETY: the caller's promise, and that many are left.
                length = unsafe { indices.count_consecutive::<BYTES>(position, row, most) };
            }
            self.push(Run { offset: rows.start_of(row), bytes: length * rows.row_bytes, address })?;
            position += length;
        }
        Ok(())
    }

    /// # Safety
    /// The integers must be in host memory.
    unsafe fn push_ranges(&mut self, ranges: Ranges, memory: u64, size: u64) -> Result<()> {
        let mut packed = 0;
        for position in 0..ranges.offsets.count {
            // SAFETY: the caller's promise, and each list has as many integers as there are ranges.
            let load = |list: Indices| unsafe { list.load(position) };
            let (offset, length) = (load(ranges.offsets), load(ranges.lengths));
            let place = ranges.places.map_or(packed, load);
            ranges.check_one(position, [offset, length, place], size)?;
            packed += length;
            if length > 0 {
                let address = memory.wrapping_add(place as u64);
                self.push(Run { offset: offset as u64, bytes: length as u64, address })?;
            }
        }
        Ok(())
    }
}

impl Selection<'_> {
    /// # Safety
    /// The integers must be in host memory. To be zeroed, each place must be writable.
    unsafe fn each_chunk(
        &self,
        size: u64,
        padding: Padding,
        each: impl FnMut(&[Run]) -> Result<()>,
    ) -> Result<()> {
        let runs = Vec::with_capacity(CHUNK_RUNS.min(self.count() as usize));
        let mut chunks = Chunks { runs, bytes: 0, each };
        // SAFETY: the caller's promise.
        unsafe {
            match self.wanted {
                Wanted::Ranges(ranges) => chunks.push_ranges(ranges, self.memory, size),
                Wanted::Rows { rows, indices: None, .. } => chunks.push(Run {
                    offset: rows.offset,
                    bytes: rows.row_bytes,
                    address: self.memory,
                }),
                Wanted::Rows { rows, indices: Some(indices), stride } => {
                    let places = (self.memory, stride);
                    match indices.bytes {
                        1 => chunks.push_rows::<1>(rows, indices, places, padding),
                        2 => chunks.push_rows::<2>(rows, indices, places, padding),
                        4 => chunks.push_rows::<4>(rows, indices, places, padding),
                        _ => chunks.push_rows::<8>(rows, indices, places, padding),
                    }
                }
            }
        }?;
        chunks.hand_over()
    }

    /// Gives `read` the runs in order, on a drive of `size` bytes, and zeroes the places of the padding index.
    /// If any range is out of bounds it gives none, and a bad index ends the runs with an error.
    ///
    /// # Safety
    /// The integers must be in host memory, and each place writable.
    pub(super) unsafe fn runs_to_read(
        &self,
        size: u64,
        read: impl FnMut(&[Run]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Wanted::Ranges(_) = self.wanted {
                self.survey(size)?;
            }
            self.each_chunk(size, Padding::Zeroed, read)
        }
    }

    /// Gives `write` the runs in order, on a drive of `size` bytes. [`Selection::survey`] must have passed, or a
    /// bad index would fail after some had been given.
    ///
    /// # Safety
    /// The integers must be in host memory.
    pub(super) unsafe fn runs_to_write(
        &self,
        size: u64,
        write: impl FnMut(&[Run]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.each_chunk(size, Padding::Skipped, write) }
    }

    /// The bytes from the lowest run to the end of the highest. It fails if any row or range is out of bounds
    /// on a drive of `size` bytes.
    ///
    /// # Safety
    /// The integers must be in host memory.
    pub(crate) unsafe fn survey(&self, size: u64) -> Result<Range<u64>> {
        let (mut start, mut end) = (u64::MAX, 0);
        let widen = |runs: &[Run]| {
            for run in runs {
                (start, end) = (start.min(run.offset), end.max(run.offset + run.bytes));
            }
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.each_chunk(size, Padding::Skipped, widen) }?;
        Ok(start.min(end)..end)
    }
}
