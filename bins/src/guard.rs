//! What stands between a write and someone's data.

use std::{ops::Range, path::Path, time::Duration};

use nvm_gpu::{
    Result, error,
    internals::{file::OpenFile, transport::DriveKind, units::Bytes, volume::Volume},
};
use parking_lot::Mutex;

use crate::{
    sample::{self, Sample},
    stderr::warn,
};

/// Opens a file to write to `drive` or to compare with it. A write must not change its own source.
pub fn open_input(path: &Path, drive: &Volume) -> Result<OpenFile> {
    let input = OpenFile::open(path)?;
    let is_member = |input| drive.files().any(|file| file.is_same(&input));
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
    // A sweep writes the same blocks again and again.
    static ALLOWED: Mutex<Range<u64>> = Mutex::new(0..0);
    let is_emulated = matches!(drive.kind(), DriveKind::Emu | DriveKind::EmuGpu);
    // Unless a server has it, an emulated drive was made a moment ago.
    if is_emulated && !drive.controllers().any(|controller| controller.is_shared()) {
        return Ok(Sample::default().new_generation());
    }
    let mut allowed = ALLOWED.lock();
    let must_ask = !force && (blocks.start < allowed.start || blocks.end > allowed.end);
    let found = match sample::sample(drive, blocks.clone(), must_ask, timeout) {
        // Blocks that cannot be read are often just what someone wants to overwrite.
        Err(error) if force && matches!(error.kind(), nvm_gpu::ErrorKind::Command(_)) => {
            Sample::default()
        }
        found => found?,
    };
    if let Some((name, block)) = found.foreign_block.as_ref().filter(|_| !force) {
        return Err(error!(
            Invalid,
            "{name} holds data: block {block} is neither zeros nor the test pattern"
        )
        .with_help("pass --force to overwrite it"));
    }
    if must_ask && found.unread_bytes > 0 {
        let (name, unread) = (drive.name(), Bytes(found.unread_bytes));
        warn(format_args!(
            "only samples of {name} were checked for data: {unread} may be overwritten unread"
        ));
    }
    *allowed = blocks;
    Ok(found.new_generation())
}
