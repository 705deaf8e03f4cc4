//! Reading and writing any bytes of a volume from the CPU, through a bounce buffer of fixed size.

use std::{ptr, time::Duration};

use super::{CpuQueue, Selection, Volume, rows::Piece};
use crate::{
    Result,
    dma::{Contiguity, DmaMemory, Length},
    spec::io,
    wait,
};

const DEPTH: usize = 32;
/// Room for a command of the largest block under each CID.
const BUFFER_BYTES: u64 = 2 << 20;
const POISON: u8 = 0xa5;

/// A CPU queue and its buffer.
pub struct HostIo {
    volume: Volume,
    queue: CpuQueue,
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

    /// Fills `data` from byte `offset`.
    pub fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: it has no indices, and its output is `data`.
        unsafe {
            self.gather(&Selection::range(offset, data.len() as u64, data.as_mut_ptr() as u64))
        }
    }

    /// Reads rows into host memory, many at once.
    ///
    /// # Safety
    /// The indices must be readable, and each row's place writable.
    pub unsafe fn gather(&mut self, selection: &Selection) -> Result<()> {
        selection.rows.check(&self.volume)?;
        let slot_bytes = (BUFFER_BYTES / DEPTH as u64).min(CpuQueue::max_transfer(&self.volume));
        let (shift, mut indices) = (self.volume.block_shift(), Ok(()));
        let rows = (0..selection.count()).map_while(|position| {
            // SAFETY: the caller vouches for the indices.
            let row = unsafe { selection.row(position) }.map_err(|error| indices = Err(error));
            let (row, place) = (row.ok()?, position * selection.out_stride);
            if row.is_none() {
                // SAFETY: the caller vouches for the place.
                unsafe {
                    ((selection.out + place) as *mut u8)
                        .write_bytes(0, selection.rows.row_bytes as usize)
                };
            }
            Some(row.map(|row| selection.rows.pieces(row, place, shift, slot_bytes)))
        });
        let mut pieces = rows.flatten().flatten().fuse();
        let mut pipeline = self.queue.pipeline(&self.buffer.mappings)?;
        let mut in_slot = [Piece::default(); DEPTH];
        loop {
            while let Some(cid) = pipeline.next_cid()
                && let Some(piece) = pieces.next()
            {
                let slot = u64::from(cid) * slot_bytes;
                if self.poison {
                    self.buffer.memory.fill(slot + piece.skip, piece.bytes, POISON);
                }
                pipeline.submit(io::READ, piece.lba, piece.blocks, slot)?;
                in_slot[usize::from(cid)] = piece;
            }
            if pipeline.in_flight() == 0 {
                return indices;
            }
            wait::check_interrupt()?;
            pipeline.ring()?;
            let mut ended = Some(pipeline.wait()?);
            while let Some(cid) = ended {
                let Piece { skip, bytes, place, .. } = in_slot[usize::from(cid)];
                let from = self.buffer.memory.pointer(u64::from(cid) * slot_bytes + skip, bytes);
                // SAFETY: the slot's command has ended, and the caller vouches for the place.
                unsafe {
                    ptr::copy_nonoverlapping(from, (selection.out + place) as _, bytes as usize)
                };
                ended = pipeline.poll()?;
            }
        }
    }

    /// Writes `data` at byte `offset`. The rest of a block that it partly covers is kept.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let rows = Selection::range(offset, data.len() as u64, 0).rows;
        rows.check(&self.volume)?;
        let (shift, DmaMemory { mappings, memory }) = (self.volume.block_shift(), &self.buffer);
        for Piece { lba, blocks, skip, bytes, place } in rows.pieces(0, 0, shift, BUFFER_BYTES) {
            wait::check_interrupt()?;
            let (blocks, last) = (u64::from(blocks), u64::from(blocks - 1));
            if skip > 0 {
                self.queue.read(lba, 1, mappings, 0)?;
            }
            if skip + bytes < blocks << shift {
                self.queue.read(lba + last, 1, mappings, last << shift)?;
            }
            memory.write(skip, &data[place as usize..][..bytes as usize]);
            self.queue.write(lba, blocks, mappings, 0)?;
        }
        Ok(())
    }

    /// Moves completed writes to stable storage.
    pub fn flush(&mut self) -> Result<()> {
        self.queue.flush()
    }
}
