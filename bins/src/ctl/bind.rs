//! `nvm-ctl bind` and `nvm-ctl unbind`.

use std::ffi::OsString;

use clap::{Args, ValueEnum};
use nvm_gpu::{
    Result,
    internals::system::{HELPER_DRIVER, PciDrive, VFIO_DRIVER},
};

use super::print::print;
use crate::{
    machine::binding::{self, Move},
    process,
    progress::waiting,
};

#[derive(Clone, Copy, ValueEnum)]
enum Driver {
    /// The helper module, which can reach GPU memory
    Libnvm,
    /// VFIO, for the staged path with no module of ours
    VfioPci,
}

#[derive(Args)]
pub struct Bind {
    /// A PCI address such as 05:00.0, or a node such as /dev/nvme1n1
    #[arg(value_name = "DRIVE", required = true)]
    drives: Vec<OsString>,

    /// The driver to give them to
    #[arg(long, value_enum, default_value = "libnvm")]
    driver: Driver,
}

#[derive(Args)]
pub struct Unbind {
    /// A PCI address such as 05:00.0, or a node such as /dev/libnvm0
    #[arg(value_name = "DRIVE", required = true)]
    drives: Vec<OsString>,
}

/// All at once, since moving one drive can change what a node's name means.
fn find(names: &[OsString]) -> Result<Vec<PciDrive>> {
    names.iter().map(|name| crate::machine::current().find_drive(name)).collect()
}

/// A signal takes effect between drives, so that none is left halfway.
fn move_each(drives: &[PciDrive], step: impl Fn(&PciDrive) -> Result<Move>) -> Result<()> {
    process::catch_signals()?;
    drives.iter().try_for_each(|drive| {
        process::check_interrupt()?;
        let Move { from, to } = waiting(&format!("moving {}", drive.address()), || step(drive))?;
        let [from, to] = [from, to].map(|driver| driver.unwrap_or("no driver".into()));
        let what = if from == to { format!("stays with {to}") } else { format!("{from} -> {to}") };
        let nodes = drive.nodes().iter().map(|node| node.display().to_string()).collect::<Vec<_>>();
        let nodes =
            if nodes.is_empty() { String::new() } else { format!(" ({})", nodes.join(" ")) };
        print(format_args!("{}: {what}{nodes}", drive.address()))
    })
}

impl Bind {
    pub fn run(&self) -> Result<()> {
        let driver = match self.driver {
            Driver::Libnvm => HELPER_DRIVER,
            Driver::VfioPci => VFIO_DRIVER,
        };
        let drives = find(&self.drives)?;
        // If one would be refused, none is touched.
        let check = |drive| binding::check_bind(drive, driver);
        waiting("looking for users of the drives", || drives.iter().try_for_each(check))?;
        move_each(&drives, |drive| binding::bind(drive, driver))
    }
}

impl Unbind {
    pub fn run(&self) -> Result<()> {
        move_each(&find(&self.drives)?, binding::unbind)
    }
}
