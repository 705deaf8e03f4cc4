//! One call's batch, as the kernels take it.

use super::sys;
use crate::nvme::volume::{Indices, Ranges, Rows, Selection, Wanted};

/// What is done with a batch's rows or ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// Takes rows that have been written out of their table's cache.
    Evict,
    /// Gives rows slots, which hold them until the next acquire.
    Acquire,
    /// Gives rows slots, if any can be spared.
    Prefetch,
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub operation: Operation,
    pub batch: sys::nvm_gather_batch,
    /// The table. For ranges it has one row, which is the whole drive.
    pub rows: &'a Rows,
    pub ranges: Option<Ranges>,
    /// The most bytes that the batch moves, unless its ranges overlap. Only the GPU knows their lengths.
    pub most_bytes: u64,
}

pub fn integers(list: Option<Indices>) -> sys::nvm_integers {
    let convert = |Indices { address, stride, bytes, signed, .. }| sys::nvm_integers {
        address,
        stride: stride as u64,
        bytes,
        is_signed: signed.into(),
    };
    list.map(convert).unwrap_or_default()
}

impl<'a> Work<'a> {
    /// The batch has only the caller's addresses so far.
    pub fn new(operation: Operation, rows: &'a Rows, selection: &Selection) -> Self {
        let (indices, stride, ranges) = match selection.wanted {
            Wanted::Rows { indices, stride, .. } => (indices, stride, None),
            Wanted::Ranges(ranges) => (Some(ranges.offsets), 0, Some(ranges)),
        };
        let padding = indices.and_then(|indices| indices.padding);
        let batch = sys::nvm_gather_batch {
            offset: rows.offset,
            row_bytes: rows.row_bytes,
            rows: rows.count,
            indices: integers(indices),
            count: selection.count(),
            has_padding: padding.is_some().into(),
            padding: padding.unwrap_or(0) as u64,
            memory: selection.memory,
            stride,
            ..Default::default()
        };
        let most_bytes = match ranges {
            Some(ranges) => ranges.capacity.min(rows.row_bytes),
            None => batch.count.saturating_mul(rows.row_bytes),
        };
        Self { operation, batch, rows, ranges, most_bytes }
    }

    /// The most `pieces` that the batch has, unless its ranges overlap.
    pub fn most_pieces(&self, pieces: &sys::nvm_pieces) -> u64 {
        match self.ranges {
            Some(_) => 2 * self.batch.count + self.most_bytes / pieces.bytes,
            None => self.batch.count.saturating_mul(pieces.per_row),
        }
    }
}
