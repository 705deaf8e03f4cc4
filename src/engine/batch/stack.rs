//! Rows that are made of several tensors, each from parts that may lie anywhere on a drive.

use crate::{
    Result, error,
    nvme::volume::{Bounds, Rows},
};

/// The most parts in a row.
const MOST_PARTS: usize = 1024;

pub struct Stack {
    /// For each tensor of a row, the bytes in each of its parts.
    pub tensors: Vec<Vec<u64>>,
    /// Where each part of each row starts.
    pub offsets: Vec<u64>,
    pub rows: u64,
    pub row_bytes: u64,
}

impl Stack {
    /// The stack of `rows`, each with the offsets of its parts, and one row that spans them all.
    pub fn new(tensors: Vec<Vec<u64>>, rows: &[Vec<u64>], drive: Bounds) -> Result<(Self, Rows)> {
        let parts = tensors.concat();
        if tensors.iter().any(Vec::is_empty) || !(1..=MOST_PARTS).contains(&parts.len()) {
            return Err(error!(
                Usage,
                "each tensor of a row needs a part, and a row has 1 to {MOST_PARTS} parts"
            ));
        }
        let (mut start, mut end) = (u64::MAX, 0);
        for (number, offsets) in rows.iter().enumerate() {
            if offsets.len() != parts.len() {
                let (given, wanted) = (offsets.len(), parts.len());
                return Err(error!(Usage, "row {number} has {given} parts, not {wanted}"));
            }
            for (&offset, &bytes) in offsets.iter().zip(&parts) {
                drive.check(offset, bytes)?;
                (start, end) = (start.min(offset), end.max(offset + bytes));
            }
        }
        let row_bytes = parts.iter().try_fold(0u64, |sum, &bytes| sum.checked_add(bytes));
        let row_bytes = row_bytes.ok_or_else(|| error!(Usage, "a row's size overflows 64 bits"))?;
        let stack = Self { tensors, offsets: rows.concat(), rows: rows.len() as u64, row_bytes };
        Ok((stack, Rows::one(start.min(end), end.saturating_sub(start))))
    }
}
