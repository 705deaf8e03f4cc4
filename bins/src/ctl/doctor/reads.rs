//! The checks that read a drive: from the CPU, over each transfer alone, and then over a whole path.

use std::sync::Arc;

use nvm_gpu::{
    ErrorKind, Result,
    internals::{
        cuda::Device,
        queue::{DoorbellKind, GpuQueues, Path, QueueConfig},
        volume::{Target, Volume, VolumeOptions},
    },
};

use super::{
    findings::Findings,
    p2p::{P2pChecks, Transfer},
};
use crate::machine::preflight::{Check, Status};

const HOST_READ: &str = "host-read";
const PATH: &str = "path";

/// A transfer's check, and what passing it shows.
fn describe(transfer: Transfer) -> (&'static str, &'static str) {
    match transfer {
        Transfer::Doorbell => ("doorbell", "the GPU rang, and the drive answered"),
        Transfer::CommandFetch => ("command-fetch", "the drive fetched a command from GPU memory"),
        Transfer::DataWrite => ("data-write", "the drive wrote a block to GPU memory"),
        Transfer::CompletionWrite => {
            ("completion-write", "the drive wrote a completion to GPU memory")
        }
    }
}

/// The checks that need both a GPU and a drive that works.
pub fn skipped(why: &str) -> impl Iterator<Item = Check> {
    let names = Transfer::ALL.map(|transfer| describe(transfer).0).into_iter().chain([PATH]);
    names.map(move |name| Check::skip(name, why))
}

fn check_transfer(
    checks: &P2pChecks<'_>,
    gpu: &Arc<dyn Device>,
    transfer: Transfer,
    on_pcie: bool,
) -> Check {
    let (name, shown) = describe(transfer);
    if on_pcie && gpu.info().pci_address.is_none() && transfer != Transfer::Doorbell {
        return Check::skip(name, "the CPU simulator has no memory on the PCIe bus");
    }
    match checks.check(gpu, transfer) {
        Ok(()) if on_pcie => Check::ok(name, shown),
        Ok(()) => Check::ok(name, format!("{shown} (a software controller, so no peer transfer)")),
        Err(error) if error.kind() != ErrorKind::Unsupported => {
            Check::of_error(name, Status::Fail, &error)
        }
        Err(error) => {
            Check::of_error(name, if on_pcie { Status::Warn } else { Status::Skip }, &error)
        }
    }
}

/// Opens queues as a program would.
fn try_path(drive: &Volume, gpu: &Arc<dyn Device>, on_pcie: bool) -> (Check, Option<Path>) {
    let options = QueueConfig { threads: 32, ..QueueConfig::default() };
    match GpuQueues::open(gpu, drive, &options) {
        Ok(queues) => {
            let (path, doorbell, reason) = (queues.path(), queues.doorbell(), queues.reason());
            let needs_cpu = path == Path::Staged || doorbell == DoorbellKind::Relayed;
            let status = if on_pcie && needs_cpu { Status::Warn } else { Status::Ok };
            let message = format!("{path}, with {doorbell} doorbells ({reason})");
            (Check::new(PATH, status, message), Some(path))
        }
        Err(error) => (Check::of_error(PATH, Status::Fail, &error), None),
    }
}

/// Returns the drive, if the CPU can read it, and the path that a program would get.
pub fn run(
    target: &Target,
    namespace: u32,
    gpu: Option<&Arc<dyn Device>>,
    findings: &mut Findings,
) -> Result<(Option<Volume>, Option<Path>)> {
    let options = VolumeOptions { namespace, ..nvm_gpu_sim::volume_options(gpu) };
    let drive = Volume::open(target, &options);
    let opened = drive.as_ref().map_err(Clone::clone);
    let (drive, checks) = match opened.and_then(|drive| Ok((drive, P2pChecks::new(drive)?))) {
        Ok(both) => both,
        Err(error) => {
            findings.add([Check::of_error(HOST_READ, Status::Fail, &error)])?;
            return findings.add(skipped("the CPU cannot read the drive")).map(|()| (None, None));
        }
    };
    let (controller, transport) =
        (drive.members()[0].namespace.controller(), drive.members()[0].transport());
    let subject = transport.pci_address().map_or(controller.name().into(), |it| it.to_string());
    let mut add = |check: Check| findings.add([check.about(&subject)]);
    let (model, pairs) = (&controller.data().model, controller.queue_pairs());
    add(Check::ok(
        HOST_READ,
        format!("the CPU read block 0 of {model}, which has {pairs} queue pairs"),
    ))?;

    let Some(gpu) = gpu else {
        return skipped("there is no GPU").try_for_each(add).map(|()| (Some(drive.clone()), None));
    };
    let on_pcie = drive.crosses_pcie();
    Transfer::ALL
        .into_iter()
        .try_for_each(|transfer| add(check_transfer(&checks, gpu, transfer, on_pcie)))?;
    let (check, path) = try_path(drive, gpu, on_pcie);
    add(check).map(|()| (Some(drive.clone()), path))
}
