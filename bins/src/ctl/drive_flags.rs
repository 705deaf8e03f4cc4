//! The flags of the subcommands that work on one drive.

use std::{ffi::OsString, sync::Arc, time::Duration};

use clap::{ArgAction, Args};
use nvm_gpu::{
    Result,
    driver::Controller,
    storage::{Drive, DriveOptions, Target},
};
use serde_json::Value;

use crate::{
    flags::{self, Gpu},
    process,
};

#[derive(Args)]
pub struct DriveFlags {
    /// The drive: /dev/libnvmN, a PCI address, a file, a block device, emu[:k=v,...] or emu-gpu[:k=v,...]
    #[arg(short, long, value_name = "DRIVE", required = true, action = ArgAction::Append)]
    pub ctrl: Vec<OsString>,

    /// Print the result as one JSON object on stdout
    #[arg(long)]
    pub json: bool,
}

impl DriveFlags {
    fn target(&self, namespace: u32, writable: bool) -> Result<(Target, DriveOptions)> {
        let target = flags::one_drive(&self.ctrl)?;
        let device =
            matches!(target, Target::EmuGpu(_)).then(|| Gpu::open(None, false)).transpose()?;
        let device = device.map(|(device, _)| device);
        Ok((target, DriveOptions { namespace, writable, device, ..DriveOptions::default() }))
    }

    pub fn open_controller(&self) -> Result<Arc<Controller>> {
        let (target, options) = self.target(1, false)?;
        Drive::open_controller(&target, &options)
    }

    /// Runs `work`, which returns its JSON object and its text, and prints one of them.
    pub fn report(&self, work: impl FnOnce() -> Result<(Value, String)>) -> Result<()> {
        match process::catch_signals().and_then(|()| work()) {
            Ok((object, _)) if self.json => super::print_json(object),
            Ok((_, text)) if text.is_empty() => Ok(()),
            Ok((_, text)) => super::print(text),
            Err(error) if self.json => {
                super::print_json_error(&error);
                Err(error)
            }
            Err(error) => Err(error),
        }
    }
}

#[derive(Args)]
pub struct DataFlags {
    #[command(flatten)]
    pub drive: DriveFlags,

    /// The namespace
    #[arg(short, long, visible_alias = "ns", value_name = "ID", default_value = "1", value_parser = flags::positive::<u32>)]
    namespace: u32,

    /// The first byte on the drive
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = flags::number::<u64>)]
    pub offset: u64,

    /// How long a command may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = flags::time)]
    pub timeout: Duration,
}

impl DataFlags {
    pub fn open(&self, writable: bool) -> Result<Drive> {
        let (target, options) = self.drive.target(self.namespace, writable)?;
        Drive::open(&target, &options)
    }
}
