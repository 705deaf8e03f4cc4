//! Reading and writing any bytes of a volume from the CPU, through a bounce buffer of fixed size.

use std::{ops::Range, ptr, time::Duration};

use super::{CpuQueue, Rows, Selection, Volume};
use crate::{
    Result,
    file::{Run, SharedRead, share_reads},
    nvme::{
        dma::{Contiguity, DmaMemory, Length},
        spec::io,
    },
    wait,
};

const DEPTH: usize = 32;
/// Room for a command of the largest block under each CID.
const BUFFER_BYTES: u64 = 2 << 20;
/// The runs that are collected before any is read, so that neighbours can share a command.
const MOST_COLLECTED: usize = 1 << 16;
const POISON: u8 = 0xa5;

/// The blocks of 2^`shift` bytes that hold `run`.
fn blocks_of(run: &Run, shift: u32) -> Range<u64> {
    run.offset >> shift..(run.offset + run.bytes).div_ceil(1 << shift)
}

/// A CPU queue and its buffer.
pub struct HostIo {
    volume: Volume,
    /// The queue is idle between calls.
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
        row.check(self.volume.bounds())?;
        // SAFETY: it has no indices, and its memory is `data`.
        unsafe { self.gather(&Selection::first(&row, data.as_mut_ptr() as u64)) }.map(drop)
    }

    /// Writes `data` at byte `offset`. The rest of a block that it partly covers is kept.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let run = Run { offset, bytes: data.len() as u64, address: data.as_ptr() as u64 };
        self.volume.check_bytes(offset, run.bytes)?;
        // SAFETY: the run's memory is `data`.
        unsafe { self.write_runs(&[run]) }
    }

    /// Reads rows or ranges into host memory, many at once, and returns their bytes. If any range is out
    /// of bounds, none is read.
    ///
    /// # Safety
    /// The selection's integers must be readable, and each place writable.
    pub unsafe fn gather(&mut self, selection: &Selection) -> Result<u64> {
        let (slot_bytes, block) = (self.slot_bytes(), self.volume.block_bytes());
        let (size, mut pieces, mut bytes) = (self.volume.bytes(), Vec::new(), 0);
        // SAFETY: the caller's promise.
        unsafe {
            selection.runs_to_read(size, |runs| {
                bytes += runs.iter().map(|run| run.bytes).sum::<u64>();
                pieces.extend(runs.iter().flat_map(|run| run.cut_to_blocks(block, slot_bytes)));
                if pieces.len() >= MOST_COLLECTED {
                    self.read_pieces(&mut pieces)?;
                    pieces.clear();
                }
                Ok(())
            })?;
            self.read_pieces(&mut pieces).map(|()| bytes)
        }
    }

    /// Reads `pieces`, each of which fits a slot. Those whose blocks touch share a command.
    ///
    /// # Safety
    /// Each piece's memory must be writable.
    unsafe fn read_pieces(&mut self, pieces: &mut [Run]) -> Result<()> {
        let (slot_bytes, block) = (self.slot_bytes(), self.volume.block_bytes());
        pieces.sort_unstable_by_key(|piece| piece.offset);
        let mut reads = share_reads(pieces, block, slot_bytes).fuse();
        let mut pipeline = self.queue.pipeline(&self.buffer.mappings)?;
        // Each CID's first block, and its pieces.
        let mut in_slot: [(u64, &[Run]); DEPTH] = [(0, &[]); DEPTH];
        loop {
            while let Some(cid) = pipeline.next_cid()
                && let Some(SharedRead { bytes, runs }) = reads.next()
            {
                let (first, slot) = (bytes.start / block, u64::from(cid) * slot_bytes);
                let blocks = bytes.end.div_ceil(block) - first;
                if self.poison {
                    self.buffer.memory.fill(slot, blocks * block, POISON);
                }
                pipeline.submit(io::READ, first, blocks as u32, slot)?;
                in_slot[usize::from(cid)] = (first, runs);
            }
            if pipeline.in_flight() == 0 {
                return Ok(());
            }
            wait::check_interrupt()?;
            pipeline.ring()?;
            let mut ended = Some(pipeline.wait()?);
            while let Some(cid) = ended {
                let (first, runs) = in_slot[usize::from(cid)];
                for run in runs {
                    let place = u64::from(cid) * slot_bytes + (run.offset - first * block);
                    let from = self.buffer.memory.pointer(place, run.bytes);
                    // SAFETY: the slot's command has ended, and the caller vouches for the run's memory.
                    unsafe { ptr::copy_nonoverlapping(from, run.address as _, run.bytes as usize) };
                }
                ended = pipeline.poll()?;
            }
        }
    }

    /// Writes rows or ranges from host memory, once [`Selection::survey`] has passed.
    ///
    /// # Safety
    /// The selection's integers and each place must be readable.
    pub unsafe fn scatter(&mut self, selection: &Selection) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { selection.runs_to_write(self.volume.bytes(), |runs| self.write_runs(runs)) }
    }

    /// Writes `runs` from host memory, many at once, with the result of writing them in order.
    /// A block that one covers in part is read first.
    ///
    /// # Safety
    /// Each run's memory must be readable.
    unsafe fn write_runs(&mut self, runs: &[Run]) -> Result<()> {
        let (slot_bytes, shift, block) =
            (self.slot_bytes(), self.volume.block_shift(), self.volume.block_bytes());
        // A block that is covered in part is a piece by itself, so that no other is read.
        let end_of = |offset: u64, end: u64| match offset % block {
            0 if end - offset >= block => (offset + slot_bytes).min(end / block * block),
            within => offset - within + block,
        };
        let mut pieces = runs.iter().flat_map(|run| run.cut(end_of)).peekable();
        let mut pipeline = self.queue.pipeline(&self.buffer.mappings)?;
        // Each CID's piece, and whether its command is the read.
        let mut in_slot = [None::<(Run, bool)>; DEPTH];
        // The CID that has just ended comes next, so a write finds in its slot what its read left.
        let mut read = None;
        loop {
            while let Some(cid) = pipeline.next_cid() {
                let is_free = |piece: &Run| {
                    let (own, others) = (blocks_of(piece, shift), in_slot.iter().flatten());
                    others
                        .map(|it| blocks_of(&it.0, shift))
                        .all(|it| it.end <= own.start || own.end <= it.start)
                };
                let new = || pieces.next_if(is_free).map(|piece| (piece, piece.bytes < block));
                let Some((piece, reads)) = read.take().map(|piece| (piece, false)).or_else(new)
                else {
                    break;
                };
                let (Range { start, end }, slot) =
                    (blocks_of(&piece, shift), u64::from(cid) * slot_bytes);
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
