//! The flags of the subcommands that work on a drive.

use std::{ffi::OsString, sync::Arc, time::Duration};

use clap::{ArgAction, Args};
use nvm_gpu::{
    Result,
    internals::{
        driver::Controller,
        volume::{self, Target, Volume, VolumeOptions},
    },
};
use serde_json::Value;

use super::print;
use crate::{
    flags::{self, Gpu},
    output, process,
    progress::waiting,
};

#[derive(Args)]
pub struct DriveFlags {
    /// The drive: /dev/libnvmN, a PCI address, a file, a block device, emu[:k=v,...] or emu-gpu[:k=v,...]. To read or write a stripe, repeat it or pass stripe:FILE
    #[arg(short, long, value_name = "DRIVE", required = true, action = ArgAction::Append)]
    pub ctrl: Vec<OsString>,

    /// Print the result as one JSON object on stdout
    #[arg(long)]
    pub json: bool,
}

impl DriveFlags {
    fn target(&self, namespace: u32, writable: bool) -> Result<(Target, VolumeOptions)> {
        let target = flags::drives(&self.ctrl)?;
        let device = target.needs_gpu().then(|| Gpu::open(None, false)).transpose()?;
        let usual = nvm_gpu_sim::volume_options(device.as_ref().map(|(device, _)| device));
        Ok((target, VolumeOptions { namespace, writable, ..usual }))
    }

    /// For a subcommand that only looks at the members.
    pub fn open_stripe(&self, namespace: u32, unit: u64) -> Result<Volume> {
        let (target, options) = self.target(namespace, false)?;
        Volume::open_stripe(target.members(), unit, &options)
    }

    pub fn open_controller(&self) -> Result<Arc<Controller>> {
        let (target, options) = self.target(1, false)?;
        volume::open_controller(&target, &options)
    }

    /// Runs `work`, which returns its JSON object and its text, and prints one of them.
    pub fn report(&self, work: impl FnOnce() -> Result<(Value, String)>) -> Result<()> {
        if self.json {
            output::reserve_stdout();
        }
        let work = |()| waiting("waiting for the drive", work);
        match process::catch_signals().and_then(work).map_err(process::explain) {
            Ok((object, _)) if self.json => print::print_json(object),
            Ok((_, text)) if text.is_empty() => Ok(()),
            Ok((_, text)) => print::print(text),
            Err(error) if self.json => {
                print::print_json_error(&error);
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
    pub fn open(&self, writable: bool) -> Result<Volume> {
        let (target, options) = self.drive.target(self.namespace, writable)?;
        Volume::open(&target, &options)
    }
}
