//! Which bytes of a drive a call moves, and their places in a caller's memory.

use std::iter;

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

/// Bytes that follow each other both on the drive and in the caller's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    /// Where they start on the drive.
    pub offset: u64,
    /// How many there are.
    pub bytes: u64,
    /// Where they start in memory.
    pub address: u64,
}

impl Run {
    /// Takes in `next` if that follows this run, and returns whether it does.
    fn absorb(&mut self, next: &Self) -> bool {
        let follows =
            self.offset + self.bytes == next.offset && self.address + self.bytes == next.address;
        if follows {
            self.bytes += next.bytes;
        }
        follows
    }

    /// Cuts the run into pieces. `end_of` takes the offsets of a piece's start and of the run's end, and
    /// says where that piece must end at the latest.
    pub(super) fn cut(mut self, end_of: impl Fn(u64, u64) -> u64) -> impl Iterator<Item = Self> {
        iter::from_fn(move || {
            if self.bytes == 0 {
                return None;
            }
            let end = self.offset + self.bytes;
            let piece = Self { bytes: end_of(self.offset, end).min(end) - self.offset, ..self };
            self.offset += piece.bytes;
            self.address += piece.bytes;
            self.bytes -= piece.bytes;
            Some(piece)
        })
    }
}

/// One row or range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    /// Where it starts on the drive. A row of the padding index is nowhere.
    offset: Option<u64>,
    bytes: u64,
    address: u64,
}

/// The error for the index at `position` of a batch.
pub fn bad_index(index: i128, position: u64, rows: u64) -> Error {
    error!(Index, "index {index}, at position {position}, is out of range for {rows} rows")
}

impl Indices {
    fn check(&self, what: &str) -> Result<()> {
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

    /// # Safety
    /// The indices must be in host memory, and `position` must be below their count.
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
        let (what, capacity) = (format_args!("range {position}, of {length} bytes"), self.capacity);
        match length {
            0 => Ok(()),
            ..0 => Err(error!(Index, "range {position} has the negative length {length}")),
            _ if !fits(offset, size) => {
                Err(error!(Index, "{what} from byte {offset}, is not within the drive's {size}"))
            }
            _ if !fits(place, capacity) => {
                Err(error!(Index, "{what} at place {place}, does not fit the array's {capacity}"))
            }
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

    /// The runs to read, on a drive of `size` bytes. It zeroes the rows of the padding index as it passes
    /// them. If any range is out of bounds it fails at once, and a bad index ends the runs with an error.
    /// A row of fewer than `merged_below` bytes joins the run that it follows.
    ///
    /// # Safety
    /// For as long as the result is used, the integers must be in host memory, and each place writable.
    pub(super) unsafe fn runs_to_read(
        &self,
        size: u64,
        merged_below: u64,
    ) -> Result<impl Iterator<Item = Result<Run>>> {
        // SAFETY: the caller vouches for the integers.
        let spans = || unsafe { self.spans(size) };
        if let Wanted::Ranges(_) = self.wanted {
            spans().try_for_each(|span| span.map(drop))?;
        }
        let single = |span| match span {
            Ok(Span { offset: Some(offset), bytes, address }) => {
                Some(Ok(Run { offset, bytes, address }))
            }
            Ok(Span { bytes: 0, .. }) => None,
            Ok(Span { bytes, address, .. }) => {
                // SAFETY: the caller vouches for the place.
                unsafe { (address as *mut u8).write_bytes(0, bytes as usize) };
                None
            }
            Err(error) => Some(Err(error)),
        };
        let mut singles = spans().filter_map(single).peekable();
        Ok(iter::from_fn(move || {
            let mut first = singles.next()?;
            if let Ok(run) = &mut first {
                let mut joins = |next: &Run| next.bytes < merged_below && run.absorb(next);
                while singles.next_if(|next| next.as_ref().is_ok_and(&mut joins)).is_some() {}
            }
            Some(first)
        }))
    }

    /// The runs to write, on a drive of `size` bytes. It fails if any row or range is out of bounds.
    ///
    /// # Safety
    /// The integers must be in host memory.
    pub(crate) unsafe fn runs_to_write(&self, size: u64) -> Result<Vec<Run>> {
        let mut runs = Vec::<Run>::new();
        // SAFETY: the caller's promise.
        for span in unsafe { self.spans(size) } {
            let Span { offset: Some(offset), bytes, address } = span? else { continue };
            let next = Run { offset, bytes, address };
            if !runs.last_mut().is_some_and(|last| last.absorb(&next)) {
                runs.push(next);
            }
        }
        Ok(runs)
    }

    /// The rows or ranges in order, on a drive of `size` bytes.
    ///
    /// # Safety
    /// The selection's integers must be in host memory for as long as the result is used.
    unsafe fn spans(&self, size: u64) -> impl Iterator<Item = Result<Span>> {
        let mut packed = 0;
        (0..self.count()).map(move |position| {
            // SAFETY: the caller's promise, and each list has as many as there are spans.
            let load = |list: Indices| unsafe { list.load(position) };
            let (offset, bytes, place) = match self.wanted {
                Wanted::Rows { rows, indices, stride } => {
                    let index = indices.map_or(0, load);
                    let row = u64::try_from(index).ok().filter(|&row| row < rows.count);
                    let is_padding = indices.is_some_and(|it| it.padding == Some(index as i64));
                    if row.is_none() && !is_padding {
                        return Err(bad_index(index, position, rows.count));
                    }
                    let offset = row.filter(|_| !is_padding).map(|row| rows.start_of(row));
                    (offset, rows.row_bytes, position * stride)
                }
                Wanted::Ranges(ranges) => {
                    let (offset, length) = (load(ranges.offsets), load(ranges.lengths));
                    let place = ranges.places.map_or(packed, load);
                    ranges.check_one(position, [offset, length, place], size)?;
                    packed += length;
                    ((length > 0).then_some(offset as u64), length as u64, place as u64)
                }
            };
            Ok(Span { offset, bytes, address: self.memory.wrapping_add(place) })
        })
    }
}
