//! Checking data on the host.

use nvm_gpu::{
    Error, ErrorKind, Result, error,
    internals::{
        file::{Mapped, OpenFile},
        pattern, system,
        volume::Volume,
    },
};
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

/// Up to this size, a copy from a mapping is cheaper than a system call.
const LARGEST_MAPPED_READ: usize = 16 << 10;

/// What a drive should hold.
pub enum Reference<'a> {
    /// The test pattern: of the generation that we wrote, or of any that a whole block agrees on.
    Pattern(Option<u16>),
    /// A file whose first byte is at `start`, and past its end zeros. `is_there` if we have seen to that.
    File { file: &'a OpenFile, start: u64, is_there: bool },
    /// The files behind a drive or a stripe, and a mapping of each that allows one.
    Files(&'a Volume, Vec<Option<Mapped>>),
}

/// A thread for each CPU, to check data.
pub struct Checkers(ThreadPool);

impl Checkers {
    pub fn new() -> Result<Self> {
        let threads = ThreadPoolBuilder::new().num_threads(system::available_cpus());
        let pool = threads.thread_name(|_| "nvm-verify".into()).build();
        pool.map(Self).map_err(|why| error!(Os, "cannot start the threads that verify: {why}"))
    }

    /// Returns the error of the first part that has one. `check` gets room that it can use again.
    pub fn check<Part: Sync, Scratch: Default>(
        &self,
        parts: &[Part],
        check: impl Fn(&Part, &mut Scratch) -> Result<()> + Sync,
    ) -> Result<()> {
        let check = |scratch: &mut Scratch, part| check(part, scratch).err();
        let first = || parts.par_iter().map_init(Scratch::default, check).find_map_first(|it| it);
        self.0.install(first).map_or(Ok(()), Err)
    }
}

/// The error for a drive's byte that is not the test pattern, or not the one `written` by us.
pub fn pattern_mismatch(byte: u64, block_shift: u32, written: bool) -> Error {
    let (block, within) = (byte >> block_shift, byte & ((1 << block_shift) - 1));
    let what = if written { "what was written" } else { "the test pattern" };
    let error = error!(
        Mismatch,
        "verification failed: block {block}, from its byte {within}, is not {what}"
    );
    if written {
        return error;
    }
    error.with_help(
        "if the drive never held the pattern, `nvm-ctl fill` writes it over what is there",
    )
}

fn first_difference(a: &[u8], b: &[u8]) -> Option<u64> {
    (a != b).then(|| a.iter().zip(b).take_while(|(a, b)| a == b).count() as u64)
}

/// Compares `data` with a file from its byte `from`, which is the drive's byte `offset`.
fn compare(
    (file, mapped): (&OpenFile, Option<&Mapped>),
    (from, offset, block_shift): (u64, u64, u32),
    data: &[u8],
    scratch: &mut Vec<u8>,
) -> Result<()> {
    scratch.resize(data.len(), 0);
    let suits = data.len() <= LARGEST_MAPPED_READ && from + data.len() as u64 <= file.bytes();
    // The system call also names the cause of a mapping's failure.
    if !mapped.is_some_and(|mapped| suits && mapped.read(from, scratch).is_ok()) {
        file.read_padded(from, scratch)?;
    }
    let Some(same) = first_difference(data, scratch) else { return Ok(()) };
    let (block, byte, name) = ((offset + same) >> block_shift, from + same, file.path().display());
    Err(error!(Mismatch, "verification failed: block {block} differs from {name} at byte {byte}"))
}

impl<'a> Reference<'a> {
    /// For a drive whose members are all files.
    pub fn files(drive: &'a Volume) -> Self {
        let mappings = drive.files().map(Mapped::for_random_reads);
        Self::Files(drive, mappings.collect())
    }

    /// Checks `data`, read at byte `offset`; for the pattern, that is the start of a block.
    pub fn check(
        &self,
        offset: u64,
        data: &[u8],
        block_shift: u32,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        match *self {
            Self::File { file, start, is_there } => {
                let compared =
                    compare((file, None), (offset - start, offset, block_shift), data, scratch);
                compared.map_err(|error| match error.kind() {
                    ErrorKind::Mismatch if !is_there => error.with_help(
                        "if the file was never put on the drive, `nvm-ctl write` does that, and so does \
                         nvm-latency-bench's --write",
                    ),
                    _ => error,
                })
            }
            Self::Files(drive, ref mappings) => {
                let mut rest = data;
                drive.extents(offset..offset + data.len() as u64).try_for_each(|extent| {
                    let file = drive.members()[extent.member].file();
                    let file = file.expect("every member is a file");
                    let part = rest.split_off(..extent.bytes as usize);
                    let place = (extent.offset, extent.offset, block_shift);
                    let part = part.expect("the extents cover the data");
                    compare((file, mappings[extent.member].as_ref()), place, part, scratch)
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
