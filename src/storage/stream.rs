//! Reading and writing any bytes of a drive from the CPU, through a buffer of fixed size.

use std::{ops::Range, time::Duration};

use super::{Drive, rows::Piece};
use crate::{
    Result,
    dma::{Contiguity, Length},
    driver::{QueuePair, SharedRegion, StripeQueue},
    error,
    spec::{PAGE, io},
    units::Bytes,
};

const DEPTH: u32 = 32;
const POISON: u8 = 0xa5;

/// A queue pair on each member, and their buffer.
pub struct Stream {
    drive: Drive,
    queue: StripeQueue,
    buffer: SharedRegion,
    piece_blocks: u64,
}

impl Stream {
    /// It moves `piece_bytes` at a time, or a block if that is more.
    pub fn new(drive: &Drive, piece_bytes: u64, timeout: Duration) -> Result<Self> {
        let shift = drive.namespace().block_shift();
        // An unaligned piece touches one block more.
        let piece_blocks = (piece_bytes >> shift) + 1;
        let buffer = drive
            .namespace()
            .allocate(Length(piece_blocks << shift).padded(PAGE)?, Contiguity::Any)?;
        Ok(Self {
            drive: drive.clone(),
            queue: StripeQueue::new(drive.namespace(), DEPTH, timeout)?,
            buffer,
            piece_blocks,
        })
    }

    /// An error unless `length` bytes at `offset` are all on `drive`.
    pub fn check(drive: &Drive, offset: u64, length: u64) -> Result<()> {
        if offset.checked_add(length).is_some_and(|end| end <= drive.bytes()) {
            return Ok(());
        }
        let (name, size) = (drive.name(), drive.bytes());
        let drive = format!("{name}, which has {size} bytes ({})", Bytes(size));
        Err(error!(Invalid, "{length} bytes from byte {offset} reach past the end of {drive}"))
    }

    /// Cuts a range of bytes into pieces: each one's blocks, and its bytes within the range.
    fn pieces(
        &self,
        offset: u64,
        length: usize,
    ) -> impl Iterator<Item = (Range<u64>, Range<usize>)> + use<> {
        let (shift, step, end) =
            (self.drive.namespace().block_shift(), self.piece_blocks, offset + length as u64);
        let end_block = if length == 0 { 0 } else { end.div_ceil(1 << shift) };
        (offset >> shift..end_block).step_by(step as usize).map(move |first| {
            let blocks = first..end_block.min(first + step);
            let within = |block: u64| ((block << shift).clamp(offset, end) - offset) as usize;
            (blocks.clone(), within(blocks.start)..within(blocks.end))
        })
    }

    /// Reads blocks to the buffer from its block `at`, over poison, so that stale data cannot pass.
    fn fetch(&mut self, blocks: Range<u64>, at: u64) -> Result<()> {
        let (shift, count) = (self.drive.namespace().block_shift(), blocks.end - blocks.start);
        self.buffer.memory.fill(at << shift, count << shift, POISON);
        self.queue.read(blocks.start, count, &self.buffer.mappings, at << shift)
    }

    /// Fills `data` from byte `offset`.
    pub fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        Self::check(&self.drive, offset, data.len() as u64)?;
        let shift = self.drive.namespace().block_shift();
        for (blocks, bytes) in self.pieces(offset, data.len()) {
            let skip = offset + bytes.start as u64 - (blocks.start << shift);
            self.fetch(blocks, 0)?;
            self.buffer.memory.read(skip, &mut data[bytes]);
        }
        Ok(())
    }

    /// The largest piece that [`Stream::scatter`] takes: a whole number of blocks.
    pub(super) fn slot_bytes(&self) -> u64 {
        let namespace = self.drive.namespace();
        let share = (self.piece_blocks / u64::from(DEPTH)).max(1) << namespace.block_shift();
        share.min(QueuePair::max_transfer(namespace))
    }

    /// Reads many pieces at once, each to its place from `out`. The buffer must have a block for
    /// each command in flight.
    ///
    /// # Safety
    /// Each piece's place must be writable.
    pub(super) unsafe fn scatter(
        &mut self,
        pieces: impl Iterator<Item = Piece>,
        out: *mut u8,
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<()> {
        let (slot_bytes, mut pieces) = (self.slot_bytes(), pieces.fuse());
        let mut pipeline = self.queue.pipeline(&self.buffer.mappings)?;
        let mut in_slot = [Piece::default(); DEPTH as usize];
        loop {
            while let Some(id) = pipeline.next_id()
                && let Some(piece) = pieces.next()
            {
                pipeline.submit(io::READ, piece.block, piece.blocks, u64::from(id) * slot_bytes)?;
                in_slot[usize::from(id)] = piece;
            }
            if pipeline.in_flight() == 0 {
                return Ok(());
            }
            if interrupted() {
                return Err(error!(Aborted, "interrupted"));
            }
            pipeline.ring()?;
            let mut ended = Some(pipeline.wait()?);
            while let Some(id) = ended {
                let Piece { skip, bytes, place, .. } = in_slot[usize::from(id)];
                let from = self.buffer.memory.pointer(u64::from(id) * slot_bytes + skip, bytes);
                // SAFETY: the slot's command has ended, and the caller vouches for the place.
                unsafe { from.copy_to_nonoverlapping(out.add(place as usize), bytes as usize) };
                ended = pipeline.poll()?;
            }
        }
    }

    /// Writes `data` at byte `offset`. The rest of a block that it partly covers is kept.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        Self::check(&self.drive, offset, data.len() as u64)?;
        let shift = self.drive.namespace().block_shift();
        for (blocks, bytes) in self.pieces(offset, data.len()) {
            let (skip, count) =
                (offset + bytes.start as u64 - (blocks.start << shift), blocks.end - blocks.start);
            if skip > 0 {
                self.fetch(blocks.start..blocks.start + 1, 0)?;
            }
            if skip + (bytes.len() as u64) < count << shift {
                self.fetch(blocks.end - 1..blocks.end, count - 1)?;
            }
            self.buffer.memory.write(skip, &data[bytes]);
            self.queue.write(blocks.start, count, &self.buffer.mappings, 0)?;
        }
        Ok(())
    }

    /// Moves completed writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        self.queue.flush()
    }
}
