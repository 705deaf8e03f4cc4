//! Turning runs that missed the page cache into as few system calls as they need.

use std::{ops::Range, ptr, slice, sync::Arc};

use super::{FileSet, Run, Segment, run::share_reads};
use crate::{Error, Result, error, system::page_bytes};

/// The most bytes in one read.
const READ_BYTES: u64 = 256 << 10;
/// Linux takes no more in one call.
const MOST_SEGMENTS: usize = 1024;

/// Cuts `run` at the ends of files, and gives `each` every piece with the number of its file, or with none
/// for the padding between two.
fn cut_by_file(files: &FileSet, run: &Run, mut each: impl FnMut(Option<usize>, Run)) {
    let Range { start: mut done, end } = run.range();
    for (number, own) in files.descriptors.layout.pieces(done..end) {
        if done < own.start {
            each(None, run.part(done..own.start));
        }
        done = own.end;
        each(Some(number), run.part(own));
    }
    if done < end {
        each(None, run.part(done..end));
    }
}

/// One read call, and the runs that it serves.
pub struct Fetch {
    /// The file's number in its set.
    pub file: usize,
    /// The set's addresses, aligned for `O_DIRECT` as far as the file reaches.
    pub addresses: Range<u64>,
    runs: Vec<Run>,
}

/// The memory that a [`Fetch`] reads into. A read that gets stuck keeps it, and touches nothing else.
pub struct Bounce {
    pub segment: Segment,
    pub owner: Arc<Vec<u8>>,
}

impl Fetch {
    /// The reads that serve `missed`, in the order of their addresses. It zeroes what no file has.
    ///
    /// # Safety
    /// Each run's memory must be writable.
    pub unsafe fn plan(files: &FileSet, missed: &[Run]) -> Vec<Self> {
        let (page, mut pieces) = (page_bytes(), Vec::with_capacity(missed.len()));
        for run in missed {
            cut_by_file(files, run, |file, piece| match file {
                Some(_) => pieces.extend(piece.cut_to_blocks(page, READ_BYTES)),
                // SAFETY: the caller's promise.
                None => unsafe { (piece.address as *mut u8).write_bytes(0, piece.bytes as usize) },
            });
        }
        pieces.sort_unstable_by_key(|piece| piece.offset);
        let (layout, unit) = (&files.descriptors.layout, files.direct_alignment.unwrap_or(1));
        let (mut fetches, mut rest) = (Vec::new(), &pieces[..]);
        while let Some((file, _)) = rest.first().and_then(|it| layout.pieces(it.range()).next()) {
            let Range { start, end } = layout.files[file].addresses();
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|piece| piece.offset < end));
            for read in share_reads(own, page, READ_BYTES) {
                let addresses = (read.bytes.start / unit * unit).max(start)
                    ..read.bytes.end.next_multiple_of(unit).min(end);
                fetches.push(Self { file, addresses, runs: read.runs.into() });
            }
        }
        fetches
    }

    pub fn length(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// Allocates memory for the read.
    pub fn bounce(&self, files: &FileSet) -> Bounce {
        let (length, unit) = (self.length() as usize, files.direct_alignment.unwrap_or(1) as usize);
        let mut memory = Vec::<u8>::with_capacity(length + unit);
        let start = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(unit));
        Bounce { segment: Segment { start, length }, owner: Arc::new(memory) }
    }

    /// Copies the runs from `bounce` to their places.
    ///
    /// # Safety
    /// The read into `bounce` must have succeeded, and each run's memory must be writable.
    pub unsafe fn deliver(&self, bounce: &Bounce) {
        for run in &self.runs {
            let skipped = (run.offset - self.addresses.start) as usize;
            // SAFETY: the run is among the bytes that were read, and the caller vouches for its place.
            unsafe {
                let from = bounce.segment.start.add(skipped);
                ptr::copy_nonoverlapping(from, run.address as *mut u8, run.bytes as usize);
            }
        }
    }

    /// Says where the read has failed.
    pub fn explain(&self, files: &FileSet, error: Error) -> Error {
        files.cannot("read", self.file, self.runs[0].offset, error)
    }
}

/// One write call.
pub struct WriteCall {
    /// The file's number in its set.
    pub file: usize,
    /// The set's addresses.
    pub addresses: Range<u64>,
    pub segments: Vec<Segment>,
}

impl WriteCall {
    /// The calls that write `runs` in order. It is an error if that would lose bytes, in the padding between
    /// two files.
    ///
    /// # Safety
    /// Each run's memory must be readable.
    pub unsafe fn plan(files: &FileSet, runs: &[Run]) -> Result<Vec<Self>> {
        let (mut calls, mut lost) = (Vec::<Self>::new(), None);
        for run in runs {
            cut_by_file(files, run, |file, piece| {
                let segment = Segment::of(&piece);
                let follows = |last: &&mut Self| {
                    (Some(last.file), last.addresses.end) == (file, piece.offset)
                        && last.segments.len() < MOST_SEGMENTS
                };
                if let Some(last) = calls.last_mut().filter(follows) {
                    last.addresses.end += piece.bytes;
                    last.segments.push(segment);
                } else if let Some(file) = file {
                    calls.push(Self { file, addresses: piece.range(), segments: vec![segment] });
                } else {
                    // SAFETY: the caller's promise.
                    let padding = unsafe { slice::from_raw_parts(segment.start, segment.length) };
                    lost = lost.or(padding.iter().any(|&byte| byte != 0).then_some(piece.offset));
                }
            });
        }
        let Some(offset) = lost else { return Ok(calls) };
        let name = files.name();
        Err(error!(Invalid, "cannot write to {name} at byte {offset}: it lies between two files"))
    }
}
