//! Checking data on the host.

use nvm_gpu::{
    Error, Result, error,
    internals::{pattern, soft::file::Backing, volume::Volume},
};

/// What a drive should hold.
#[derive(Clone, Copy)]
pub enum Reference<'a> {
    /// The test pattern: of the generation that we wrote, or of any that a whole block agrees on.
    Pattern(Option<u16>),
    /// A file, read the ordinary way, whose first byte is at this offset. Past its end, zeros.
    File(&'a Backing, u64),
    /// The files behind a drive or a stripe, each read the ordinary way.
    Files(&'a Volume),
}

/// The error for a drive's byte that is not the test pattern, or not the one `written` by us.
pub fn pattern_mismatch(byte: u64, block_shift: u32, written: bool) -> Error {
    let (block, within) = (byte >> block_shift, byte & ((1 << block_shift) - 1));
    let what = if written { "what was written" } else { "the test pattern" };
    error!(Mismatch, "verification failed: block {block}, from its byte {within}, is not {what}")
}

fn first_difference(a: &[u8], b: &[u8]) -> Option<u64> {
    (a != b).then(|| a.iter().zip(b).take_while(|(a, b)| a == b).count() as u64)
}

impl Reference<'_> {
    /// Checks `data`, read at byte `offset`; for the pattern, that is the start of a block.
    pub fn check(
        &self,
        offset: u64,
        data: &[u8],
        block_shift: u32,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        match *self {
            Self::File(file, start) => {
                scratch.resize(data.len(), 0);
                file.read_padded(offset - start, scratch)?;
                let Some(same) = first_difference(data, scratch) else { return Ok(()) };
                let (block, byte, name) =
                    ((offset + same) >> block_shift, offset + same - start, file.path().display());
                Err(error!(
                    Mismatch,
                    "verification failed: block {block} differs from {name} at byte {byte}"
                ))
            }
            Self::Files(drive) => {
                let mut rest = data;
                drive.extents(offset..offset + data.len() as u64).try_for_each(|extent| {
                    let file = drive.members()[extent.member]
                        .file
                        .as_ref()
                        .expect("every member is a file");
                    let part = rest
                        .split_off(..extent.bytes as usize)
                        .expect("the extents cover the data");
                    Reference::File(file.backing(), 0).check(
                        extent.offset,
                        part,
                        block_shift,
                        scratch,
                    )
                })
            }
            Self::Pattern(wanted) => {
                for (at, block) in
                    (offset..).step_by(1 << block_shift).zip(data.chunks(1 << block_shift))
                {
                    let found = pattern::generation_of(block, at);
                    // A file's last few bytes may be too few to have a generation.
                    if found.is_some() && (wanted.is_none() || found == wanted || block.len() < 8) {
                        continue;
                    }
                    let first = pattern::generation_of(&block[..block.len().min(8)], at);
                    scratch.resize(block.len(), 0);
                    pattern::fill(scratch, at, wanted.or(first).unwrap_or(0));
                    let word = first_difference(block, scratch).unwrap_or(0) & !7;
                    return Err(pattern_mismatch(at + word, block_shift, wanted.is_some()));
                }
                Ok(())
            }
        }
    }
}
