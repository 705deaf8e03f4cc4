//! Which bytes of a drive a call moves, and their places in a caller's memory.

use super::Rows;
use crate::{Error, Result, error};

/// Integers in a caller's memory: row indices, or the offsets or lengths of ranges.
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
    /// The index that names no row: a gather gives zeros for it, and a scatter skips it.
    pub padding: Option<i64>,
}

/// Byte ranges of a drive, and their places in one array.
#[derive(Clone, Copy, Debug)]
pub struct Ranges {
    /// Where each starts on the drive.
    pub offsets: Indices,
    /// The bytes in each. A range of none may have any offset and place.
    pub lengths: Indices,
    /// Where each starts in the array. Without them, each follows the one before.
    pub places: Option<Indices>,
    /// The bytes in the array.
    pub capacity: u64,
}

/// The bytes of a drive that a call moves.
#[derive(Clone, Copy, Debug)]
pub enum Wanted<'a> {
    /// Rows of a table, or without indices its first. `stride` is the bytes from each one's place to
    /// the next.
    #[allow(missing_docs)]
    Rows { rows: &'a Rows, indices: Option<Indices>, stride: u64 },
    /// Ranges.
    Ranges(Ranges),
}

/// Which bytes of a drive correspond to which of a caller's memory.
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a> {
    /// The bytes.
    pub wanted: Wanted<'a>,
    /// The address from which their places count.
    pub memory: u64,
}

/// The error for the index at `position` of a batch.
pub fn bad_index(index: i128, position: u64, rows: u64) -> Error {
    error!(Index, "index {index}, at position {position}, is out of range for {rows} rows")
}

impl Indices {
    /// One 64-bit field of each of `count` structures of `stride` bytes. The first is at `address`.
    pub(crate) fn column(address: u64, count: u64, stride: usize) -> Self {
        Self { address, count, stride: stride as i64, bytes: 8, signed: false, padding: None }
    }

    /// An error if they make no sense, whatever their values. It calls them `what`.
    pub(crate) fn check(&self, what: &str) -> Result<()> {
        let bytes = u64::from(self.bytes);
        if !matches!(bytes, 1 | 2 | 4 | 8) {
            return Err(error!(Usage, "an index has 1, 2, 4 or 8 bytes, not {bytes}"));
        }
        let offsets = self.address | if self.count > 1 { self.stride as u64 } else { 0 };
        if self.count > 0 && !offsets.is_multiple_of(bytes) {
            return Err(error!(Usage, "the {what} are not aligned to their size"));
        }
        Ok(())
    }

    /// The value of one that has been extended to 64 bits.
    pub(crate) fn value(&self, word: u64) -> i128 {
        if self.signed { (word as i64).into() } else { word.into() }
    }

    /// The integer at `position`, extended to 64 bits.
    ///
    /// # Safety
    /// The integers must be in host memory, have `BYTES` each, and be more than `position`.
    #[inline]
    pub(super) unsafe fn load_sized<const BYTES: u32>(&self, position: u64) -> u64 {
        let at = self.address.wrapping_add_signed(self.stride.wrapping_mul(position as i64));
        // SAFETY: the caller's promise. Another thread may change them, so the load is not repeated.
        let word: u64 = unsafe {
            match BYTES {
                1 => (at as *const u8).read_volatile().into(),
                2 => (at as *const u16).read_volatile().into(),
                4 => (at as *const u32).read_volatile().into(),
                _ => (at as *const u64).read_volatile(),
            }
        };
        let unused = 64 - 8 * BYTES;
        if self.signed { ((word << unused) as i64 >> unused) as u64 } else { word }
    }

    /// How many integers from `position` on count up from `first`, which is that at `position`: at least one,
    /// and up to `most`.
    ///
    /// # Safety
    /// As for `load_sized`, and there must be `most` from `position` on.
    #[inline]
    pub(super) unsafe fn count_consecutive<const BYTES: u32>(
        &self,
        position: u64,
        first: u64,
        most: u64,
    ) -> u64 {
        // SAFETY: the caller's promise, and each step below is less than `most`.
        let difference =
            |step| unsafe { self.load_sized::<BYTES>(position + step) } ^ (first + step);
        let mut count = 1;
        // A branch for each would take longer than its row's copy.
        while count + 8 <= most
            && (count..count + 8).fold(0, |all, step| all | difference(step)) == 0
        {
            count += 8;
        }
        while count < most && difference(count) == 0 {
            count += 1;
        }
        count
    }

    /// The value of the integer at `position`.
    ///
    /// # Safety
    /// The integers must be in host memory, and be more than `position`.
    pub(crate) unsafe fn load(&self, position: u64) -> i128 {
        // SAFETY: the caller's promise.
        self.value(unsafe {
            match self.bytes {
                1 => self.load_sized::<1>(position),
                2 => self.load_sized::<2>(position),
                4 => self.load_sized::<4>(position),
                _ => self.load_sized::<8>(position),
            }
        })
    }
}

impl Ranges {
    /// An error unless the range at `position` is on a drive of `size` bytes, and has a place in the
    /// array.
    pub(crate) fn check_one(
        &self,
        position: u64,
        [offset, length, place]: [i128; 3],
        size: u64,
    ) -> Result<()> {
        let fits = |start: i128, end: u64| start >= 0 && start + length <= end.into();
        let (what, capacity) = (|| format!("range {position}, of {length} bytes"), self.capacity);
        match length {
            0 => Ok(()),
            ..0 => Err(error!(Index, "range {position} has the negative length {length}")),
            _ if !fits(offset, size) => Err(error!(
                Index,
                "{} from byte {offset}, is not within the drive's {size}",
                what()
            )),
            _ if !fits(place, capacity) => Err(error!(
                Index,
                "{} at place {place}, does not fit the array's {capacity}",
                what()
            )),
            _ => Ok(()),
        }
    }
}

impl<'a> Selection<'a> {
    /// The first of `rows`, at the address `memory`.
    pub fn first(rows: &'a Rows, memory: u64) -> Self {
        Self { wanted: Wanted::Rows { rows, indices: None, stride: rows.row_bytes }, memory }
    }

    /// How many rows or ranges are wanted.
    pub fn count(&self) -> u64 {
        match self.wanted {
            Wanted::Rows { indices, .. } => indices.map_or(1, |indices| indices.count),
            Wanted::Ranges(ranges) => ranges.offsets.count,
        }
    }

    /// An error if it makes no sense, whatever its integers are.
    pub(crate) fn check(&self) -> Result<()> {
        match self.wanted {
            Wanted::Rows { rows: Rows { row_bytes, .. }, stride, .. } if stride < *row_bytes => {
                Err(error!(Usage, "rows of {row_bytes} bytes overlap at a stride of {stride}"))
            }
            Wanted::Rows { indices, .. } => indices.iter().try_for_each(|it| it.check("indices")),
            Wanted::Ranges(Ranges { offsets, lengths, places, capacity }) => {
                let count = offsets.count;
                for (what, list) in
                    [("offsets", Some(offsets)), ("lengths", Some(lengths)), ("places", places)]
                {
                    if let Some(other) = list.map(|list| list.count).filter(|&other| other != count)
                    {
                        return Err(error!(Usage, "there are {count} offsets, but {other} {what}"));
                    }
                    list.iter().try_for_each(|list| list.check(what))?;
                }
                // The lengths that fit the array are added up in 64 bits.
                let sum = count.checked_mul(if places.is_some() { 1 } else { capacity });
                sum.map(drop)
                    .ok_or_else(|| error!(Usage, "{count} ranges are too many for one call"))
            }
        }
    }
}
