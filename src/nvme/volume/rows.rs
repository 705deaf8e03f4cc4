//! Where the rows of a table are on a drive.

use std::{iter, ops::Range, sync::Arc};

use crate::{Result, error, nvme::dma::Length, units::Bytes};

/// The size of a drive, and what messages call it.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    /// The drive's name.
    pub name: &'a str,
    /// The bytes that the drive holds.
    pub bytes: u64,
}

impl Bounds<'_> {
    /// An error unless `length` bytes at `offset` all exist.
    pub fn check(&self, offset: u64, length: u64) -> Result<()> {
        let Self { name, bytes } = *self;
        if offset.checked_add(length).is_some_and(|end| end <= bytes) {
            return Ok(());
        }
        let drive = format!("{name}, which has {bytes} bytes ({})", Bytes(bytes));
        Err(error!(Invalid, "{length} bytes from byte {offset} reach past the end of {drive}"))
    }
}

/// Rows that follow each other on the drive.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// The number of the first in its table.
    pub first_row: u64,
    /// Where that starts.
    pub offset: u64,
}

#[derive(Debug)]
struct Shards {
    /// None is empty.
    list: Vec<Shard>,
    /// Where the last bytes of any end.
    end: u64,
    /// The bits in which their distances from the lowest are not all zero.
    distances: u64,
}

/// Rows of one size, from any byte of a drive: one after another, or in shards.
#[derive(Clone, Debug)]
pub struct Rows {
    /// Where the lowest starts.
    pub offset: u64,
    /// The size of each.
    pub row_bytes: u64,
    /// How many there are.
    pub count: u64,
    shards: Option<Arc<Shards>>,
}

impl Rows {
    /// `count` rows from byte `offset`.
    pub fn new(offset: u64, row_bytes: u64, count: u64) -> Self {
        Self { offset, row_bytes, count, shards: None }
    }

    /// One row of `bytes`.
    pub fn one(offset: u64, bytes: u64) -> Self {
        Self::new(offset, bytes, 1)
    }

    /// The rows of `shards` in turn, each an offset and a number of rows, which must be on `drive`.
    pub fn sharded(row_bytes: u64, shards: &[(u64, u64)], drive: Bounds) -> Result<Self> {
        let (mut list, mut count, mut end) = (Vec::new(), 0u64, 0);
        for &(offset, rows) in shards.iter().filter(|(_, rows)| *rows > 0) {
            let own = Self::new(offset, row_bytes, rows);
            own.check(drive)?;
            list.push(Shard { first_row: count, offset });
            let all = count.checked_add(rows).filter(|all| all.leading_zeros() > 0);
            count = all.ok_or_else(|| error!(Usage, "a table has fewer than 2^63 rows"))?;
            end = own.range().end.max(end);
        }
        let offset = list.iter().map(|shard| shard.offset).min().unwrap_or(0);
        let distances = list.iter().fold(0, |all, shard| all | (shard.offset - offset));
        let shards = (list.len() > 1).then(|| Arc::new(Shards { list, end, distances }));
        Ok(Self { offset, row_bytes, count, shards })
    }

    /// The shards, if there is more than one.
    pub fn shards(&self) -> Option<&[Shard]> {
        self.shards.as_ref().map(|shards| &shards.list[..])
    }

    /// An error unless they are all on `drive`.
    pub fn check(&self, drive: Bounds) -> Result<()> {
        let length = match &self.shards {
            Some(shards) => shards.end - self.offset,
            None => Length::product("the table", &[self.count, self.row_bytes])?.0,
        };
        drive.check(self.offset, length)
    }

    /// The bytes from the lowest row to the highest, once `check` has passed.
    pub fn range(&self) -> Range<u64> {
        let dense = || self.offset + self.count * self.row_bytes;
        self.offset..self.shards.as_ref().map_or_else(dense, |shards| shards.end)
    }

    /// A range that has every row with any of `bytes`. Of a table with shards, that is all rows.
    pub fn touching(&self, bytes: &Range<u64>) -> Range<u64> {
        if self.shards.is_some() || self.row_bytes == 0 {
            return 0..self.count;
        }
        let first = bytes.start.saturating_sub(self.offset) / self.row_bytes;
        first..bytes.end.saturating_sub(self.offset).div_ceil(self.row_bytes).min(self.count)
    }

    /// Whether any bytes belong to two rows.
    pub fn overlap(&self) -> bool {
        let list = self.shards().unwrap_or_default();
        let ends = list.iter().skip(1).map(|shard| shard.first_row).chain([self.count]);
        let range = |(it, end): (&Shard, u64)| {
            (it.offset, it.offset + (end - it.first_row) * self.row_bytes)
        };
        let mut ranges: Vec<_> = list.iter().zip(ends).map(range).collect();
        ranges.sort_unstable();
        ranges.windows(2).any(|two| two[0].1 > two[1].0)
    }

    /// The number after the last of the rows that follow `row` on the drive.
    pub fn end_of_shard(&self, row: u64) -> u64 {
        let list = self.shards().unwrap_or_default();
        let next = list.get(list.partition_point(|it| it.first_row <= row));
        next.map_or(self.count, |shard| shard.first_row)
    }

    /// The bytes of these `rows` in turn, as one range for each shard.
    pub fn ranges_of(&self, rows: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut row = rows.start;
        iter::from_fn(move || {
            let start = (row < rows.end).then(|| self.start_of(row))?;
            let count = self.end_of_shard(row).min(rows.end) - row;
            row += count;
            Some(start..start + count * self.row_bytes)
        })
    }

    /// Where a row starts.
    #[inline]
    pub fn start_of(&self, row: u64) -> u64 {
        let find = |list: &[Shard]| list[list.partition_point(|it| it.first_row <= row) - 1];
        let shard = self.shards().map_or(Shard { first_row: 0, offset: self.offset }, find);
        shard.offset + (row - shard.first_row) * self.row_bytes
    }

    /// The most bytes that the blocks under one row can have.
    pub fn widest_span(&self, block_bytes: u64) -> u64 {
        // Rows start only at multiples of `step` from the lowest.
        let distances = self.shards.as_ref().map_or(0, |shards| shards.distances);
        let step = 1 << (self.row_bytes | block_bytes | distances).trailing_zeros();
        let latest_start = block_bytes - step + self.offset % step;
        (latest_start + self.row_bytes).next_multiple_of(block_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_span_is_reached_and_never_passed() {
        for row_bytes in (1..1100).chain([3072, 4096, 65536]) {
            for offset in [0, 1, 8, 128, 511, 512, 4000] {
                let rows = Rows::new(offset, row_bytes, 512);
                let span = |row| (rows.start_of(row) % 512 + row_bytes).next_multiple_of(512);
                assert_eq!(
                    Some(rows.widest_span(512)),
                    (0..rows.count).map(span).max(),
                    "{rows:?}"
                );
            }
        }
    }
}
