//! `nvm-ctl doctor`: whether this machine can do it, and if not, what to change.

mod findings;
mod hardware;
mod inventory;
pub mod load;
pub mod p2p;
mod reads;
mod soak;
#[rustfmt::skip]
mod sys;
mod verdict;

use std::{ffi::OsString, time::Duration};

use clap::Args;
use nvm_gpu::{
    Result, error,
    internals::{queue::Path, volume::Target},
};

use self::{findings::Findings, verdict::Verdict};
use super::print::{print, print_json, print_json_error};
use crate::{
    flags::{self, Gpu},
    process,
    progress::Progress,
};

#[derive(Args)]
#[command(after_help = "\
It writes no data. It exits with 1 if something that it tried failed; warnings do not count.")]
pub struct Doctor {
    /// Also reset this drive, and check each transfer of the direct path on it
    #[arg(short, long, value_name = "DRIVE")]
    ctrl: Option<OsString>,

    /// The GPU's index, or cpu for the CPU simulator [default: 0]
    #[arg(short, long, value_name = "INDEX", value_parser = Gpu::parse)]
    gpu: Option<Gpu>,

    /// The namespace whose first block is read
    #[arg(short = 'i', long, value_name = "ID", default_value = "1", requires = "ctrl", value_parser = flags::positive::<u32>)]
    namespace: u32,

    /// Then read the drive under load for this long, over each route in turn, and check every byte
    #[arg(long, value_name = "TIME", requires = "ctrl", value_parser = flags::time)]
    soak: Option<Duration>,

    /// Print one JSON object on stdout: a report with no serial number or host name
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(&self) -> Result<()> {
        match self.examine() {
            Ok(failed) if failed.is_empty() => Ok(()),
            Ok(failed) => Err(error!(Unsupported, "these checks failed: {}", failed.join(", "))),
            Err(error) => {
                if self.json {
                    print_json_error(&error);
                }
                Err(error)
            }
        }
    }

    /// Prints the report, and returns the names of the checks that failed.
    fn examine(&self) -> Result<Vec<&'static str>> {
        let target = self.ctrl.as_deref().map(Target::parse).transpose()?;
        if matches!(target, Some(Target::Manifest(_))) {
            return Err(nvm_gpu::error!(Usage, "a stripe is several drives, and this needs one")
                .with_help("examine each member in turn"));
        }
        let _checking = Progress::new("checking", None, None);
        let mut findings = Findings { checks: Vec::new(), quiet: self.json };
        let gpu = Gpu::open(self.gpu, false).map(|(device, _)| device);
        let machine = crate::machine::current();
        findings.add(inventory::checks(
            &machine,
            &gpu,
            self.gpu.is_some() || self.soak.is_some(),
            target.as_ref(),
        ))?;

        process::catch_signals()?;
        let gpu = gpu.ok();
        let (drive, path) = match (&target, &gpu) {
            (Some(target), _) => reads::run(target, self.namespace, gpu.as_ref(), &mut findings)?,
            // It shows that kernels compile and run, and that files can be read. It is no drive.
            (None, Some(_)) => {
                reads::run(&Target::parse("emu".as_ref())?, 1, gpu.as_ref(), &mut findings)?;
                (None, None)
            }
            (None, None) => findings
                .add(reads::skipped("there is no GPU, and no --ctrl"))
                .map(|()| (None, None))?,
        };

        let verdict = self.soak.zip(drive.as_ref()).zip(gpu.as_ref());
        let verdict =
            verdict.map(|((time, drive), gpu)| Verdict::reach(drive, gpu, time, &mut findings));
        let verdict = verdict.transpose()?;

        let failed = findings.failed();
        if self.json {
            let mut report = findings.to_json(path);
            let gpu = gpu.as_ref().map(|gpu| gpu.info());
            report["hardware"] = hardware::describe(&machine, gpu, drive.as_ref());
            report["soak"] = verdict.as_ref().map(Verdict::to_json).into();
            print_json(report)?;
        } else if let Some(verdict) = verdict {
            print(format_args!("\n{verdict}"))?;
        } else {
            let on_host = gpu.as_ref().map(|gpu| gpu.info().is_simulator());
            let summary = summary(target.is_some(), on_host, path, failed.is_empty());
            print(format_args!("\n{summary}"))?;
        }
        Ok(failed)
    }
}

/// `on_host` is whether the GPU is the CPU simulator, if there is either.
fn summary(named: bool, on_host: Option<bool>, path: Option<Path>, sound: bool) -> String {
    let who = if on_host == Some(true) { "The CPU simulator" } else { "The GPU" };
    match path {
        Some(path) => format!("{who} reads this drive on the {path} path."),
        None if on_host.is_none() => {
            "CUDA offers no GPU. --gpu=cpu runs the same code on CPU threads.".into()
        }
        None if named => format!("{who} cannot read this drive."),
        None if sound => {
            format!("{who} can read files. No PCIe drive was tried: --ctrl=ADDRESS tries one.")
        }
        None => format!("{who} cannot read even the software controller."),
    }
}
