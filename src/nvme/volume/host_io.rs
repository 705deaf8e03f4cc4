//! Reading and writing any bytes of a volume from the CPU, through a bounce buffer of fixed size.

use std::{iter, ops::Range, ptr, time::Duration};

use super::{CpuQueue, Rows, Selection, Span, Volume, Wanted};
use crate::{
    Result,
    nvme::{
        dma::{Contiguity, DmaMemory, Length},
        spec::io,
    },
    wait,
};

const DEPTH: usize = 32;
/// Room for a command of the largest block under each CID.
const BUFFER_BYTES: u64 = 2 << 20;
const POISON: u8 = 0xa5;

/// The bytes that one command moves for a span.
#[derive(Clone, Copy, Default)]
struct Piece {
    offset: u64,
    bytes: u64,
    address: u64,
}

impl Piece {
    fn blocks(&self, shift: u32) -> Range<u64> {
        self.offset >> shift..(self.offset + self.bytes).div_ceil(1 << shift)
    }

    /// Takes in the piece that follows it both on the drive and in memory. Returns whether `next` does.
    fn absorb(&mut self, next: &Self) -> bool {
        let follows =
            (self.offset + self.bytes, self.address + self.bytes) == (next.offset, next.address);
        self.bytes += if follows { next.bytes } else { 0 };
        follows
    }

    /// Cuts it where `end_of` says that a piece from some offset ends.
    fn cut(mut self, end_of: impl Fn(u64, u64) -> u64) -> impl Iterator<Item = Self> {
        iter::from_fn(move || {
            let end = Some(self.offset + self.bytes).filter(|_| self.bytes > 0)?;
            let (first, bytes) = (self, end_of(self.offset, end).min(end) - self.offset);
            self = Self {
                offset: first.offset + bytes,
                bytes: first.bytes - bytes,
                address: first.address + bytes,
            };
            Some(Self { bytes, ..first })
        })
    }
}

/// A CPU queue and its buffer.
pub struct HostIo {
    volume: Volume,
    /// It is idle between calls.
    pub queue: CpuQueue,
    buffer: DmaMemory,
    /// Whether the buffer is overwritten before each read, so that stale data cannot pass a check.
    pub poison: bool,
}

impl HostIo {
    /// A completion may take `timeout`.
    pub fn new(volume: &Volume, timeout: Duration) -> Result<Self> {
        let buffer = volume.allocate(Length(BUFFER_BYTES), Contiguity::Any)?;
        let queue = CpuQueue::new(volume, DEPTH as u32, timeout)?;
        Ok(Self { volume: volume.clone(), queue, buffer, poison: false })
    }

    fn slot_bytes(&self) -> u64 {
        (BUFFER_BYTES / DEPTH as u64).min(CpuQueue::max_transfer(&self.volume))
    }

    /// Fills `data` from byte `offset`.
    pub fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        let row = Rows::one(offset, data.len() as u64);
        row.check(&self.volume)?;
        // SAFETY: it has no indices, and its memory is `data`.
        unsafe { self.gather(&Selection::first(&row, data.as_mut_ptr() as u64)) }
    }

    /// Writes `data` at byte `offset`. The rest of a block that it partly covers is kept.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let row = Rows::one(offset, data.len() as u64);
        row.check(&self.volume)?;
        // SAFETY: it has no indices, and its memory is `data`.
        unsafe { self.scatter(&Selection::first(&row, data.as_ptr() as u64)) }
    }

    /// Reads rows or ranges into host memory, many at once. If any range is out of bounds, none is read.
    ///
    /// # Safety
    /// The selection's integers must be readable, and each place writable.
    pub unsafe fn gather(&mut self, selection: &Selection) -> Result<()> {
        let (slot_bytes, shift, mut listed) =
            (self.slot_bytes(), self.volume.block_shift(), Ok(()));
        // SAFETY: the caller vouches for the integers.
        let spans = || unsafe { selection.spans(self.volume.bytes()) };
        if let Wanted::Ranges(_) = selection.wanted {
            spans().try_for_each(|span| span.map(drop))?;
        }
        let spans = spans().map_while(|span| span.map_err(|error| listed = Err(error)).ok());
        let mut singles = spans
            .filter_map(|Span { offset, bytes, address }| {
                if offset.is_none() && bytes > 0 {
                    // SAFETY: the caller vouches for the place.
                    unsafe { (address as *mut u8).write_bytes(0, bytes as usize) };
                }
                Some(Piece { offset: offset?, bytes, address })
            })
            .peekable();
        let wholes = iter::from_fn(move || {
            let mut whole = singles.next()?;
            // Rows that are smaller than a block would each read it again.
            while singles.next_if(|next| next.bytes >> shift == 0 && whole.absorb(next)).is_some() {
            }
            Some(whole)
        });
        let end_of = |offset: u64, _| (offset >> shift << shift).saturating_add(slot_bytes);
        let mut pieces = wholes.flat_map(|whole| whole.cut(end_of)).fuse();
        let mut pipeline = self.queue.pipeline(&self.buffer.mappings)?;
        let mut in_slot = [Piece::default(); DEPTH];
        let place =
            |cid: u16, piece: Piece| u64::from(cid) * slot_bytes + piece.offset % (1 << shift);
        loop {
            while let Some(cid) = pipeline.next_cid()
                && let Some(piece) = pieces.next()
            {
                if self.poison {
                    self.buffer.memory.fill(place(cid, piece), piece.bytes, POISON);
                }
                let Range { start, end } = piece.blocks(shift);
                pipeline.submit(
                    io::READ,
                    start,
                    (end - start) as u32,
                    u64::from(cid) * slot_bytes,
                )?;
                in_slot[usize::from(cid)] = piece;
            }
            if pipeline.in_flight() == 0 {
                drop(pieces);
                return listed;
            }
            wait::check_interrupt()?;
            pipeline.ring()?;
            let mut ended = Some(pipeline.wait()?);
            while let Some(cid) = ended {
                let piece = in_slot[usize::from(cid)];
                let from = self.buffer.memory.pointer(place(cid, piece), piece.bytes);
                // SAFETY: the slot's command has ended, and the caller vouches for the place.
                unsafe { ptr::copy_nonoverlapping(from, piece.address as _, piece.bytes as usize) };
                ended = pipeline.poll()?;
            }
        }
    }

    /// Writes rows or ranges from host memory, many at once, with the result of writing them in order.
    /// A block that one covers in part is read first. If any is out of range, none is written.
    ///
    /// # Safety
    /// The selection's integers and each place must be readable.
    pub unsafe fn scatter(&mut self, selection: &Selection) -> Result<()> {
        let (slot_bytes, shift, block) =
            (self.slot_bytes(), self.volume.block_shift(), self.volume.block_bytes());
        let mut wholes = Vec::<Piece>::new();
        // SAFETY: the caller vouches for the integers.
        for span in unsafe { selection.spans(self.volume.bytes()) } {
            let Span { offset: Some(offset), bytes, address } = span? else { continue };
            let next = Piece { offset, bytes, address };
            if !wholes.last_mut().is_some_and(|last| last.absorb(&next)) {
                wholes.push(next);
            }
        }
        // A block that is covered in part is a piece by itself, so that no other is read.
        let end_of = |offset: u64, end: u64| match offset % block {
            0 if end - offset >= block => (offset + slot_bytes).min(end / block * block),
            within => offset - within + block,
        };
        let mut pieces = wholes.into_iter().flat_map(|whole| whole.cut(end_of)).peekable();
        let mut pipeline = self.queue.pipeline(&self.buffer.mappings)?;
        // Each CID's piece, and whether its command is the read.
        let mut in_slot = [None::<(Piece, bool)>; DEPTH];
        // The CID that has just ended comes next, so a write finds in its slot what its read left.
        let mut read = None;
        loop {
            while let Some(cid) = pipeline.next_cid() {
                let is_free = |piece: &Piece| {
                    let (own, others) = (piece.blocks(shift), in_slot.iter().flatten());
                    others
                        .map(|it| it.0.blocks(shift))
                        .all(|it| it.end <= own.start || own.end <= it.start)
                };
                let new = || pieces.next_if(is_free).map(|piece| (piece, piece.bytes < block));
                let Some((piece, reads)) = read.take().map(|piece| (piece, false)).or_else(new)
                else {
                    break;
                };
                let (Range { start, end }, slot) =
                    (piece.blocks(shift), u64::from(cid) * slot_bytes);
                if !reads {
                    let to = self.buffer.memory.pointer(slot + piece.offset % block, piece.bytes);
                    // SAFETY: the slot has no command, and the caller vouches for the place.
                    unsafe {
                        ptr::copy_nonoverlapping(piece.address as _, to, piece.bytes as usize)
                    };
                }
                pipeline.submit(
                    if reads { io::READ } else { io::WRITE },
                    start,
                    (end - start) as u32,
                    slot,
                )?;
                in_slot[usize::from(cid)] = Some((piece, reads));
            }
            if pipeline.in_flight() == 0 {
                return Ok(());
            }
            wait::check_interrupt()?;
            pipeline.ring()?;
            read = in_slot[usize::from(pipeline.wait()?)]
                .take()
                .and_then(|(piece, reads)| reads.then_some(piece));
        }
    }

    /// Moves completed writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        self.queue.flush()
    }
}
