//! The arrays of a load, each as runs of one length on the drive.

use std::ops::Range;

use crate::{Result, error, file::Run, nvme::volume::Storage};

/// Runs of a drive's bytes that follow each other in one array: a tensor, or a slice of one.
#[derive(Clone, Copy, Debug)]
pub struct Runs<'a> {
    /// Where each starts on the drive.
    pub offsets: &'a [u64],
    /// The bytes in each.
    pub length: u64,
    /// Where the first goes, from the output's address.
    pub place: u64,
}

/// A tensor on a drive, or a slice of one, whose items go to one array in C's order.
#[derive(Clone, Debug)]
pub struct Strided {
    /// Where the first item is on the drive.
    pub offset: u64,
    /// The bytes in an item.
    pub item_size: u64,
    /// The number of items in each dimension, and the bytes from one to the next. The outermost comes first.
    pub dimensions: Vec<(u64, i64)>,
    /// Where the first item goes, from the output's address.
    pub place: u64,
}

enum Starts {
    Listed(Vec<u64>),
    /// The innermost dimension comes first.
    Strided {
        first: u64,
        dimensions: Vec<(u64, i64)>,
    },
}

pub struct Array {
    starts: Starts,
    pub run_bytes: u64,
    pub bytes: u64,
    pub place: u64,
}

fn too_large() -> crate::Error {
    error!(Invalid, "an array of a load has more bytes than any memory")
}

impl Array {
    /// It is an error if any run is not in `storage`.
    pub fn listed(&Runs { offsets, length, place }: &Runs, storage: &Storage) -> Result<Self> {
        for &offset in offsets {
            storage.bounds().check(offset, length)?;
        }
        let bytes = length.checked_mul(offsets.len() as u64).ok_or_else(too_large)?;
        Ok(Self { starts: Starts::Listed(offsets.into()), run_bytes: length, bytes, place })
    }

    /// It is an error if any item is not in `storage`.
    pub fn strided(array: &Strided, storage: &Storage) -> Result<Self> {
        let &Strided { offset, item_size, place, .. } = array;
        if array.dimensions.iter().any(|&(count, _)| count == 0) {
            return Ok(Self { starts: Starts::Listed(Vec::new()), run_bytes: 0, bytes: 0, place });
        }
        let (mut run_bytes, mut bytes, mut dimensions) = (item_size, item_size, Vec::new());
        let (mut lowest, mut highest) = (i128::from(offset), i128::from(offset));
        for &(count, stride) in array.dimensions.iter().rev().filter(|(count, _)| *count > 1) {
            bytes = bytes.checked_mul(count).ok_or_else(too_large)?;
            if dimensions.is_empty() && u64::try_from(stride) == Ok(run_bytes) {
                run_bytes = bytes;
                continue;
            }
            dimensions.push((count, stride));
            let reach = i128::from(count - 1) * i128::from(stride);
            (lowest, highest) =
                (lowest.saturating_add(reach.min(0)), highest.saturating_add(reach.max(0)));
        }
        for start in [lowest, highest] {
            storage.bounds().check(start.try_into().unwrap_or(u64::MAX), run_bytes)?;
        }
        Ok(Self { starts: Starts::Strided { first: offset, dimensions }, run_bytes, bytes, place })
    }

    /// Where the run `number` starts on the drive.
    pub fn start_of(&self, mut number: u64) -> u64 {
        match &self.starts {
            Starts::Listed(offsets) => offsets[number as usize],
            Starts::Strided { first, dimensions } => {
                let mut start = *first;
                for &(count, stride) in dimensions {
                    start = start.wrapping_add_signed((number % count) as i64 * stride);
                    number /= count;
                }
                start
            }
        }
    }

    /// The runs that have these `bytes` of the array, of which the first goes to `address`.
    pub fn runs(&self, bytes: Range<u64>, address: u64) -> impl Iterator<Item = Run> {
        (bytes.start / self.run_bytes..bytes.end.div_ceil(self.run_bytes)).map(move |number| {
            let whole = number * self.run_bytes;
            let (start, end) = (whole.max(bytes.start), (whole + self.run_bytes).min(bytes.end));
            Run {
                offset: self.start_of(number) + (start - whole),
                bytes: end - start,
                address: address.wrapping_add(start - bytes.start),
            }
        })
    }
}
