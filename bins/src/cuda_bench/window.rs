//! Data that has reached GPU memory, on its way to the host's checks and to `--output`.

use std::{ops::Range, slice};

use nvm_gpu::{
    Result,
    internals::{
        cuda::{Device, DeviceMemory, PinnedMemory},
        dma::Length,
    },
};

use super::plan::{Plan, WINDOW_BYTES};
use crate::{
    output::Output,
    process,
    verify::{Checkers, Reference},
};

/// The most that one thread checks at a time.
const LONGEST_RUN: u64 = 256 << 10;

/// Bytes of a piece of the window that follow each other on the drive, from `offset` there.
struct Run {
    offset: u64,
    bytes: Range<usize>,
}

pub struct Sink<'a> {
    plan: &'a Plan,
    /// What to compare with, and who does.
    checks: Option<(Reference<'a>, Checkers)>,
    output: Option<Output>,
    /// The window comes over in pieces of this size, so host memory does not grow with it.
    piece_bytes: u64,
    piece: Option<PinnedMemory>,
}

impl<'a> Sink<'a> {
    pub fn new(
        plan: &'a Plan,
        device: &dyn Device,
        reference: Option<Reference<'a>>,
        output: Option<Output>,
    ) -> Result<Self> {
        let checks =
            reference.map(|it| Checkers::new().map(|threads| (it, threads))).transpose()?;
        let piece_bytes = WINDOW_BYTES.min(plan.window_rounds().max(1) * plan.round_bytes());
        let piece = plan.keeps_data.then(|| PinnedMemory::new(device, Length(piece_bytes)));
        Ok(Self { plan, checks, output, piece_bytes, piece: piece.transpose()? })
    }

    /// The runs in these bytes of the window.
    fn runs(&self, Range { start, end }: Range<u64>, blocks: &[u64]) -> Vec<Run> {
        let (chunk, shift) = (self.plan.chunk_bytes, self.plan.block_shift);
        let (mut runs, mut at) = (Vec::new(), start);
        while at < end {
            let limit = end.min(at + LONGEST_RUN);
            let (first, last) = ((at / chunk) as usize, ((limit - 1) / chunk) as usize);
            let follows = |pair: &[u64]| pair[0] != 0 && pair[1] == pair[0] + (chunk >> shift);
            let count = 1 + blocks[first..=last].windows(2).take_while(|it| follows(it)).count();
            let run_end = limit.min((first + count) as u64 * chunk);
            if let Some(block) = blocks[first].checked_sub(1) {
                let offset = (block << shift) + at % chunk;
                let in_range = (self.plan.range.end << shift).saturating_sub(offset);
                let (from, length) = ((at - start) as usize, (run_end - at).min(in_range) as usize);
                runs.push(Run { offset, bytes: from..from + length });
            }
            at = run_end;
        }
        runs
    }

    /// Takes a window of chunks. `blocks` has each one's first block plus one, or 0 if it is empty.
    pub fn take(&mut self, window: &DeviceMemory, blocks: &[u64]) -> Result<()> {
        let Some(pinned) = &self.piece else { return Ok(()) };
        let chunks = blocks.iter().rposition(|&block| block != 0).map_or(0, |last| last as u64 + 1);
        let used = chunks * self.plan.chunk_bytes;
        for start in (0..used).step_by(self.piece_bytes as usize) {
            process::check_interrupt()?;
            let length = self.piece_bytes.min(used - start);
            // SAFETY: no kernel or drive learns the memory's address, so only this slice reaches it.
            let piece =
                unsafe { slice::from_raw_parts_mut(pinned.pointer(0, length), length as usize) };
            window.download(start, piece)?;
            let runs = self.runs(start..start + length, blocks);
            if let Some((reference, threads)) = &self.checks {
                let shift = self.plan.block_shift;
                threads.check(&runs, |run, scratch| {
                    reference.check(run.offset, &piece[run.bytes.clone()], shift, scratch)
                })?;
            }
            let Some(output) = &mut self.output else { continue };
            for Run { offset, bytes } in runs {
                // The zeros that fill a file's last block are not part of the file.
                let real = bytes.len().min(self.plan.end_byte.saturating_sub(offset) as usize);
                output.write(&piece[bytes][..real])?;
            }
        }
        Ok(())
    }

    /// Completes the output file.
    pub fn finish(self) -> Result<()> {
        self.output.map_or(Ok(()), Output::finish)
    }
}
