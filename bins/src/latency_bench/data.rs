//! The buffer, and what goes into it and comes out.

use std::{ops::Range, sync::Arc};

use nvm_gpu::{
    Result,
    internals::{cuda::Device, dma::Length, file::OpenFile, pattern, spec::PAGE, volume::Volume},
};

use super::{
    io_buffer::IoBuffer,
    plan::{Buffers, Plan},
    sequence::Chunk,
};
use crate::{
    output::Output,
    process,
    report::Rw,
    verify::{Checkers, Reference},
};

const PIECE_BYTES: u64 = 4 << 20;
/// No word of the test pattern ends in this byte.
const POISON: u8 = 0xa5;

/// A thread's room for one command's bytes, and for what they should be.
pub type Scratch = [Vec<u8>; 2];

pub struct Data<'a> {
    pub buffer: IoBuffer,
    pub length: Length,
    plan: &'a Plan,
    /// Where each queue's part of the buffer starts.
    starts: Vec<u64>,
    input: Option<&'a OpenFile>,
    generation: u16,
    reference: Reference<'a>,
    /// Where the drive's bytes end, and where those end that `reference` knows.
    end_byte: u64,
    known_end: u64,
}

impl<'a> Data<'a> {
    /// `generation` is that of the writes, if there will be any.
    pub fn new(
        drive: &'a Volume,
        device: Option<&Arc<dyn Device>>,
        plan: &'a Plan,
        input: Option<&'a OpenFile>,
        generation: Option<u16>,
    ) -> Result<Self> {
        let (starts, length) = Self::layout(plan)?;
        let buffer = IoBuffer::new(drive, device, length).map_err(|error| match plan.buffers {
            Buffers::Whole(_) if error.help().is_none() => error.with_help(
                "--input, --output and --shared keep the whole range in memory; nvm-ctl streams",
            ),
            _ => error,
        })?;
        let (start, end_byte) = (plan.bytes().start, drive.bytes());
        let (reference, known_end) = match (input, drive.files().next()) {
            (Some(input), _) if generation.is_none() => {
                (Reference::File { file: input, start, is_there: false }, start + input.bytes())
            }
            (Some(input), _) => (Reference::File { file: input, start, is_there: true }, end_byte),
            (None, Some(_)) if generation.is_none() => (Reference::files(drive), end_byte),
            (None, _) => (Reference::Pattern(generation), end_byte),
        };
        let (generation, known_end) = (generation.unwrap_or(0), known_end.min(end_byte));
        Ok(Self { buffer, length, plan, starts, input, generation, reference, end_byte, known_end })
    }

    fn slot_bytes(plan: &Plan, queue: usize) -> u64 {
        (plan.queues[queue].largest_chunk() << plan.block_shift).next_multiple_of(PAGE)
    }

    fn layout(plan: &Plan) -> Result<(Vec<u64>, Length)> {
        let (mut layout, mut starts, range) =
            (nvm_gpu::internals::dma::Layout::default(), Vec::new(), plan.bytes());
        for (index, queue) in plan.queues.iter().enumerate() {
            starts.push(match plan.buffers {
                Buffers::Slots => {
                    // Ids are reused from a stack, so none is above the most ever in flight.
                    let slots = plan.most_in_flight(queue).into();
                    layout.carve(slots, Self::slot_bytes(plan, index), PAGE)?.offset
                }
                Buffers::Whole(copies) if index as u64 >= copies => 0,
                Buffers::Whole(_) => layout.carve(1, range.end - range.start, PAGE)?.offset,
            });
        }
        Ok((starts, layout.length()))
    }

    /// Where in the buffer a queue's command goes.
    #[inline]
    pub fn offset(&self, queue: usize, id: u16, block: u64) -> u64 {
        self.starts[queue]
            + match self.plan.buffers {
                Buffers::Slots => u64::from(id) * Self::slot_bytes(self.plan, queue),
                Buffers::Whole(_) => (block - self.plan.range.start) << self.plan.block_shift,
            }
    }

    /// Puts what a write or a verified read needs at `offset`, for these bytes of the drive.
    fn fill(&self, rw: Rw, offset: u64, bytes: Range<u64>, scratch: &mut Vec<u8>) -> Result<()> {
        scratch.resize((bytes.end - bytes.start) as usize, 0);
        match (rw, self.input) {
            (Rw::Read, _) => scratch.fill(POISON),
            (_, Some(input)) => {
                input.read_padded(bytes.start - self.plan.bytes().start, scratch)?
            }
            (_, None) => pattern::fill(scratch, bytes.start, self.generation),
        }
        self.buffer.write(offset, scratch)
    }

    fn check(&self, offset: u64, bytes: Range<u64>, [found, expected]: &mut Scratch) -> Result<()> {
        found.resize(bytes.end.min(self.known_end).saturating_sub(bytes.start) as usize, 0);
        self.buffer.read(offset, found)?;
        self.reference.check(bytes.start, found, self.plan.block_shift, expected)
    }

    fn bytes(&self, chunk: Chunk) -> Range<u64> {
        chunk.block << self.plan.block_shift
            ..(chunk.block + u64::from(chunk.blocks)) << self.plan.block_shift
    }

    /// Readies a slot for its next command.
    #[inline]
    pub fn before(&self, rw: Rw, offset: u64, chunk: Chunk, scratch: &mut Scratch) -> Result<()> {
        let needed = self.plan.buffers == Buffers::Slots && (rw == Rw::Write || self.plan.verify);
        if needed { self.fill(rw, offset, self.bytes(chunk), &mut scratch[0]) } else { Ok(()) }
    }

    /// Checks a slot that a read has filled, before it is used again.
    #[inline]
    pub fn after(&self, rw: Rw, offset: u64, chunk: Chunk, scratch: &mut Scratch) -> Result<()> {
        let needed = self.plan.buffers == Buffers::Slots && rw == Rw::Read && self.plan.verify;
        if needed { self.check(offset, self.bytes(chunk), scratch) } else { Ok(()) }
    }

    /// Calls `visit` with the copy, the buffer offset and the drive's bytes of each piece of a whole range.
    fn each_piece(
        &self,
        mut visit: impl FnMut(usize, u64, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let (Buffers::Whole(copies), range) = (self.plan.buffers, self.plan.bytes()) else {
            return Ok(());
        };
        for (copy, start) in self.starts[..copies as usize].iter().enumerate() {
            for at in range.clone().step_by(PIECE_BYTES as usize) {
                process::check_interrupt()?;
                visit(copy, start + (at - range.start), at..range.end.min(at + PIECE_BYTES))?;
            }
        }
        Ok(())
    }

    /// Readies whole ranges for a phase.
    pub fn prepare(&self, rw: Rw) -> Result<()> {
        let mut scratch = Vec::new();
        self.each_piece(|_, offset, bytes| self.fill(rw, offset, bytes, &mut scratch))
    }

    /// Checks whole ranges. Slots were checked as they were filled.
    pub fn verify_buffers(&self) -> Result<()> {
        let mut pieces = Vec::new();
        self.each_piece(|_, offset, bytes| {
            pieces.push((offset, bytes));
            Ok(())
        })?;
        if pieces.is_empty() {
            return Ok(());
        }
        Checkers::new()?.check(&pieces, |(offset, bytes), scratch| {
            process::check_interrupt().and_then(|()| self.check(*offset, bytes.clone(), scratch))
        })
    }

    /// Writes each copy of the range to its file, without the zeros that fill a file's last block.
    pub fn save(&self, mut outputs: Vec<Output>) -> Result<Vec<Output>> {
        let mut piece = Vec::new();
        self.each_piece(|copy, offset, bytes| {
            piece.resize((bytes.end.min(self.end_byte) - bytes.start) as usize, 0);
            self.buffer.read(offset, &mut piece)?;
            outputs[copy].write(&piece)
        })?;
        Ok(outputs)
    }
}
