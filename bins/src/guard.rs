//! What stands between a write and someone's data.

use std::{ops::Range, path::Path, time::Duration};

use nvm_gpu::{
    Result, error,
    internals::{soft::file::Backing, transport::DriveKind, volume::Volume},
};

use crate::sample::{self, Sample};

/// Opens a file to write to `drive` or to compare with it. A write must not change its own source.
pub fn open_input(path: &Path, drive: &Volume) -> Result<Backing> {
    let input = Backing::open(path, false)?;
    let is_member = |input| drive.files().any(|file| file.backing().is_same(&input));
    if drive.is_writable() && path.metadata().is_ok_and(is_member) {
        return Err(error!(Invalid, "the drive, {}, is the input", drive.name()));
    }
    Ok(input)
}

/// Refuses to let `blocks` be overwritten while the drive holds data, unless with `force`. Returns a
/// generation of the test pattern that is new to the drive.
pub fn allow_writing(
    drive: &Volume,
    blocks: Range<u64>,
    force: bool,
    timeout: Duration,
) -> Result<u16> {
    // An emulated drive was made a moment ago.
    if matches!(drive.kind(), DriveKind::Emu | DriveKind::EmuGpu) {
        return Ok(Sample::default().new_generation());
    }
    let found = match sample::sample(drive, blocks, timeout) {
        // Blocks that cannot be read are often just what someone wants to overwrite.
        Err(error) if force && matches!(error.kind(), nvm_gpu::ErrorKind::Command(_)) => {
            Sample::default()
        }
        found => found?,
    };
    let Some((name, block)) = found.foreign_block.as_ref().filter(|_| !force) else {
        return Ok(found.new_generation());
    };
    Err(error!(Invalid, "{name} holds data: block {block} is neither zeros nor the test pattern")
        .with_help("pass --force to overwrite it"))
}
