//! `stripe`: saving the manifest by which a stripe is found again. It writes to no member.

use std::path::PathBuf;

use clap::Args;
use nvm_gpu::{
    Result, error,
    internals::{
        units::Bytes,
        volume::{Manifest, Striping},
    },
};
use serde_json::json;

use super::drive_flags::DriveFlags;
use crate::{flags, output::Output};

#[derive(Args)]
pub struct Stripe {
    #[command(flatten)]
    drives: DriveFlags,

    /// The namespace of each drive
    #[arg(short, long, visible_alias = "ns", value_name = "ID", default_value = "1", value_parser = flags::positive::<u32>)]
    namespace: u32,

    /// The bytes that each drive gets in turn: a power of two from 4K to 1G
    #[arg(long, value_name = "SIZE", default_value_t = Striping::USUAL_UNIT, value_parser = flags::positive::<u64>)]
    unit: u64,

    /// The manifest to make
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,

    /// Replace a file that is already there
    #[arg(long)]
    force: bool,
}

impl Stripe {
    pub fn run(&self) -> Result<()> {
        self.drives.report(|| {
            let name = self.output.display();
            let drive = self.drives.open_stripe(self.namespace, self.unit)?;
            let mut output = Output::create(&self.output, &flags::drive_paths(&self.drives.ctrl))?;
            if self.output.is_file() && !self.force {
                return Err(error!(
                    Invalid,
                    "{name} exists, and may be all that tells a stripe's order"
                )
                .with_help("pass --force to replace it"));
            }
            output.write(Manifest::describe(&drive, &self.output)?.as_bytes())?;
            output.finish()?;
            let (size, unit) = (drive.bytes(), self.unit);
            let members: Vec<_> = drive.members().iter().map(|one| one.namespace.name()).collect();
            let (count, whole, turn) = (members.len(), Bytes(size), Bytes(unit));
            let text =
                format!("--ctrl=stripe:{name} opens {whole} on {count} drives, in units of {turn}");
            Ok((json!({ "size": size, "unit": unit, "members": members }), text))
        })
    }
}
