//! Data that has reached GPU memory, on its way to the host's checks and to `--output`.

use nvm_gpu::{Result, internals::cuda::DeviceMemory};

use super::plan::Plan;
use crate::{output::Output, process, verify::Reference};

/// The window comes over in pieces of this size, so host memory does not grow with it.
const PIECE_BYTES: u64 = 8 << 20;

pub struct Sink<'a> {
    plan: &'a Plan,
    /// What to compare with.
    reference: Option<Reference<'a>>,
    output: Option<Output>,
    piece: Vec<u8>,
    expected: Vec<u8>,
}

impl<'a> Sink<'a> {
    pub fn new(plan: &'a Plan, reference: Option<Reference<'a>>, output: Option<Output>) -> Self {
        Self { plan, reference, output, piece: Vec::new(), expected: Vec::new() }
    }

    /// Takes a window of chunks. `blocks` has each one's first block plus one, or 0 if it is empty.
    pub fn take(&mut self, window: &DeviceMemory, blocks: &[u64]) -> Result<()> {
        let (chunk, shift) = (self.plan.chunk_bytes, self.plan.block_shift);
        let used =
            blocks.iter().rposition(|&block| block != 0).map_or(0, |last| last as u64 + 1) * chunk;
        for start in (0..used).step_by(PIECE_BYTES as usize) {
            process::check_interrupt()?;
            let end = used.min(start + PIECE_BYTES);
            self.piece.resize((end - start) as usize, 0);
            window.download(start, &mut self.piece[..])?;
            let mut at = start;
            while at < end {
                // Chunks that follow each other on the drive are taken together.
                let (first, last) = ((at / chunk) as usize, ((end - 1) / chunk) as usize);
                let follows = |pair: &[u64]| pair[0] != 0 && pair[1] == pair[0] + (chunk >> shift);
                let count =
                    1 + blocks[first..=last].windows(2).take_while(|pair| follows(pair)).count();
                let run_end = end.min((first + count) as u64 * chunk);
                if let Some(block) = blocks[first].checked_sub(1) {
                    let offset = (block << shift) + at % chunk;
                    let length =
                        (run_end - at).min((self.plan.range.end << shift).saturating_sub(offset));
                    self.accept(offset, (at - start) as usize, length as usize)?;
                }
                at = run_end;
            }
        }
        Ok(())
    }

    /// Takes `length` bytes from `start` in the piece, which were read at `offset` on the drive.
    fn accept(&mut self, offset: u64, start: usize, length: usize) -> Result<()> {
        let data = &self.piece[start..start + length];
        if let Some(reference) = self.reference {
            reference.check(offset, data, self.plan.block_shift, &mut self.expected)?;
        }
        // The zeros that fill a file's last block are not part of the file.
        let real = length.min(self.plan.end_byte.saturating_sub(offset) as usize);
        self.output.as_mut().map_or(Ok(()), |output| output.write(&data[..real]))
    }

    /// Completes the output file.
    pub fn finish(self) -> Result<()> {
        self.output.map_or(Ok(()), Output::finish)
    }
}
