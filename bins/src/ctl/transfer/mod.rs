//! `read`, `write`, `fill` and `verify`. They stream, so a file of any size needs the same memory.

mod job;

use std::path::PathBuf;

use clap::Args;
use nvm_gpu::{
    Result, error,
    internals::{file::OpenFile, pattern, volume::Volume},
};

use self::job::Job;
use super::drive_flags::DataFlags;
use crate::{flags, guard, output::Output, verify::Reference};

#[derive(Args)]
pub struct Read {
    #[command(flatten)]
    data: DataFlags,

    /// How many bytes [default: to the end of the drive]
    #[arg(long, value_name = "SIZE", value_parser = flags::positive::<u64>)]
    length: Option<u64>,

    /// The file to make
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
}

impl Read {
    pub fn run(&self) -> Result<()> {
        self.data.drive.report(|| {
            let drive = self.data.open(false)?;
            let job = Job::new(&self.data, &drive, self.length)?;
            let inputs = flags::drive_paths(&self.data.drive.ctrl);
            let mut output = Output::create(&self.output, &inputs)?;
            let done = job.read("reading", |_, piece| output.write(piece))?;
            output.finish()?;
            Ok(done.report("read", false))
        })
    }
}

#[derive(Args)]
pub struct Write {
    #[command(flatten)]
    data: DataFlags,

    /// The file or block device to copy
    #[arg(short, long, value_name = "PATH")]
    input: PathBuf,

    /// Write even over data that is neither zeros nor the test pattern
    #[arg(long)]
    force: bool,
}

impl Write {
    pub fn run(&self) -> Result<()> {
        self.data.drive.report(|| {
            let drive = self.data.open(true)?;
            let input = guard::open_input(&self.input, &drive)?;
            let job = Job::new(&self.data, &drive, Some(input.bytes()))?;
            let done = job.write("writing", self.force, |at, piece| {
                input.read_padded(at - self.data.offset, piece)
            })?;
            Ok(done.report("wrote and flushed", false))
        })
    }
}

/// The pattern is told from other data block by block. Only a file's own end may be inside a block.
fn check_whole_blocks(data: &DataFlags, length: Option<u64>, drive: &Volume) -> Result<()> {
    let block = drive.block_bytes();
    let end = length.and_then(|length| data.offset.checked_add(length));
    let mut ends = [data.offset].into_iter().chain(end.filter(|&end| end < drive.bytes()));
    let Some(byte) = ends.find(|byte| !byte.is_multiple_of(block)) else { return Ok(()) };
    Err(error!(
        Invalid,
        "the test pattern is in whole blocks, and byte {byte} is inside one of {block} bytes"
    ))
}

#[derive(Args)]
pub struct Fill {
    #[command(flatten)]
    data: DataFlags,

    /// How many bytes [default: to the end of the drive]
    #[arg(long, value_name = "SIZE", value_parser = flags::positive::<u64>)]
    length: Option<u64>,

    /// Write even over data that is neither zeros nor the test pattern
    #[arg(long)]
    force: bool,
}

impl Fill {
    pub fn run(&self) -> Result<()> {
        self.data.drive.report(|| {
            let drive = self.data.open(true)?;
            check_whole_blocks(&self.data, self.length, &drive)?;
            let job = Job::new(&self.data, &drive, self.length)?;
            let fill = |at, piece: &mut [u8]| {
                pattern::fill(piece, at, 0);
                Ok(())
            };
            Ok(job.write("filling", self.force, fill)?.report("filled and flushed", false))
        })
    }
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    data: DataFlags,

    /// The file that should be there [default: the test pattern]
    #[arg(short, long, value_name = "PATH")]
    input: Option<PathBuf>,

    /// How many bytes of the pattern [default: to the end of the drive]
    #[arg(long, value_name = "SIZE", value_parser = flags::positive::<u64>, conflicts_with = "input")]
    length: Option<u64>,
}

impl Verify {
    pub fn run(&self) -> Result<()> {
        self.data.drive.report(|| {
            let input = self.input.as_deref().map(OpenFile::open).transpose()?;
            let drive = self.data.open(false)?;
            let reference = match &input {
                Some(input) => {
                    Reference::File { file: input, start: self.data.offset, is_there: false }
                }
                None => check_whole_blocks(&self.data, self.length, &drive)
                    .map(|()| Reference::Pattern(None))?,
            };
            let job =
                Job::new(&self.data, &drive, input.as_ref().map(OpenFile::bytes).or(self.length))?;
            let (shift, mut scratch) = (drive.block_shift(), Vec::new());
            let done =
                job.read("verifying", |at, piece| reference.check(at, piece, shift, &mut scratch))?;
            Ok(done.report("verified", true))
        })
    }
}
