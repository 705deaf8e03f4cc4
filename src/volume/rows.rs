//! Rows of a table on a drive, the memory that they go to, and the reads that fetch them.

use std::ops::Range;

use super::Volume;
use crate::{Error, Result, dma::Length, error};

/// Rows of one size, one after another, from any byte of a drive.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Where the first starts.
    pub offset: u64,
    /// The size of each.
    pub row_bytes: u64,
    /// How many there are.
    pub count: u64,
}

/// Row indices: integers in a caller's memory.
#[derive(Clone, Copy, Debug)]
pub struct Indices {
    /// Where the first is. Each is aligned to its size.
    pub address: u64,
    /// How many there are.
    pub count: u64,
    /// The bytes from one to the next.
    pub stride: i64,
    /// The size of each: 1, 2, 4 or 8.
    pub bytes: u32,
    /// Whether they may be negative.
    pub signed: bool,
    /// The index that gives a row of zeros. It need not name a row.
    pub padding: Option<i64>,
}

/// Which rows go where.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// The table.
    pub rows: Rows,
    /// The rows that are wanted. Without them it is the first alone.
    pub indices: Option<Indices>,
    /// The address that the first goes to.
    pub out: u64,
    /// The bytes from each place to the next: at least a row's.
    pub out_stride: u64,
}

/// One read, and the part of it that is wanted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Piece {
    pub lba: u64,
    pub blocks: u32,
    /// The bytes before that part.
    pub skip: u64,
    pub bytes: u64,
    /// Where it goes, from the start of the output.
    pub place: u64,
}

impl Rows {
    /// An error unless they are all on `volume`.
    pub fn check(&self, volume: &Volume) -> Result<()> {
        let length = Length::product("the table", &[self.count, self.row_bytes])?;
        volume.check_bytes(self.offset, length.0)
    }

    /// The bytes that they take, once `check` has passed.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.count * self.row_bytes
    }

    /// The most bytes that the blocks under one row can have.
    pub fn widest_span(&self, block_bytes: u64) -> u64 {
        // Rows start only at multiples of `step` from the first.
        let step = 1 << (self.row_bytes | block_bytes).trailing_zeros();
        let latest_start = block_bytes - step + self.offset % step;
        (latest_start + self.row_bytes).next_multiple_of(block_bytes)
    }

    /// Cuts a row into reads of at most `most` bytes, a whole number of blocks. It goes to `place`.
    pub(super) fn pieces(
        &self,
        row: u64,
        place: u64,
        block_shift: u32,
        most: u64,
    ) -> impl Iterator<Item = Piece> + use<> {
        let start = self.offset + row * self.row_bytes;
        let end = start + self.row_bytes;
        let first = if start == end { end } else { start >> block_shift << block_shift };
        (first..end).step_by(most as usize).map(move |first| {
            let (from, to) = (first.max(start), first.saturating_add(most).min(end));
            Piece {
                lba: first >> block_shift,
                blocks: (to - first).div_ceil(1 << block_shift) as u32,
                skip: from - first,
                bytes: to - from,
                place: place + (from - start),
            }
        })
    }
}

/// The error for the index at `position` of a batch.
pub fn bad_index(index: i128, position: u64, rows: u64) -> Error {
    error!(Index, "index {index}, at position {position}, is out of range for {rows} rows")
}

impl Indices {
    pub(crate) fn check(&self) -> Result<()> {
        let bytes = u64::from(self.bytes);
        if !matches!(bytes, 1 | 2 | 4 | 8) {
            return Err(error!(Usage, "an index has 1, 2, 4 or 8 bytes, not {bytes}"));
        }
        let offsets = self.address | if self.count > 1 { self.stride as u64 } else { 0 };
        if self.count > 0 && !offsets.is_multiple_of(bytes) {
            return Err(error!(Usage, "the indices are not aligned to their size"));
        }
        Ok(())
    }

    /// # Safety
    /// They must be in host memory, and `position` must be below their count.
    unsafe fn load(&self, position: u64) -> i128 {
        let at = self.address.wrapping_add_signed(self.stride.wrapping_mul(position as i64));
        // SAFETY: the caller's promise. Another thread may change them, so each is read once.
        let word = unsafe {
            match self.bytes {
                1 => (at as *const u8).read_volatile().into(),
                2 => (at as *const u16).read_volatile().into(),
                4 => (at as *const u32).read_volatile().into(),
                _ => (at as *const u64).read_volatile(),
            }
        };
        let unused = 64 - 8 * self.bytes;
        if self.signed { ((word << unused) as i64 >> unused).into() } else { word.into() }
    }
}

impl Selection {
    /// `bytes` from byte `offset` of a drive, to `out`.
    pub fn range(offset: u64, bytes: u64, out: u64) -> Self {
        let rows = Rows { offset, row_bytes: bytes, count: 1 };
        Self { rows, indices: None, out, out_stride: bytes }
    }

    /// How many rows are wanted.
    pub fn count(&self) -> u64 {
        self.indices.map_or(1, |indices| indices.count)
    }

    /// The number of the row that is wanted at `position`, or none for the padding index.
    ///
    /// # Safety
    /// The indices must be in host memory, and `position` must be below their count.
    pub(super) unsafe fn row(&self, position: u64) -> Result<Option<u64>> {
        // SAFETY: the caller's promise.
        let index = self.indices.map_or(0, |indices| unsafe { indices.load(position) });
        if self.indices.is_some_and(|indices| indices.padding == Some(index as i64)) {
            return Ok(None);
        }
        let row = u64::try_from(index).ok().filter(|&row| row < self.rows.count);
        row.map(Some).ok_or_else(|| bad_index(index, position, self.rows.count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_span_is_reached_and_never_passed() {
        for row_bytes in (1..1100).chain([3072, 4096, 65536]) {
            for offset in [0, 1, 8, 128, 511, 512, 4000] {
                let rows = Rows { offset, row_bytes, count: 512 };
                let blocks = |row| rows.pieces(row, 0, 9, 1024).map(|piece| piece.blocks).sum();
                let widest: u32 = (0..rows.count).map(blocks).max().unwrap();
                assert_eq!(rows.widest_span(512), u64::from(widest) * 512, "{rows:?}");
            }
        }
    }
}
