//! Telling a stripe's members apart, and finding them again by their serial numbers.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Member, Target, VolumeOptions, open_controller};
use crate::{
    Error, Result, error,
    nvme::driver::Controller,
    system::{Machine, NamespaceName, PciAddress},
};

/// What is the same under every name of one drive.
#[derive(PartialEq)]
enum Identity {
    Pci(PciAddress),
    Device(u64),
    File(u64, u64),
}

fn identity(target: &Target) -> Option<(Identity, String)> {
    let (identity, path) = match target {
        Target::Pci(address) => return Some((Identity::Pci(*address), address.to_string())),
        Target::Node(node) => (Identity::Pci(Machine::this().device_behind(node)?.address()), node),
        Target::Path(path) => match fs::metadata(path).ok()? {
            device if device.file_type().is_block_device() => {
                (Identity::Device(device.rdev()), path)
            }
            file => (Identity::File(file.dev(), file.ino()), path),
        },
        _ => return None,
    };
    Some((identity, path.display().to_string()))
}

/// An error that names the first two with the same key.
pub fn check_repeats<K: PartialEq>(named: impl Iterator<Item = (K, String)>) -> Result<()> {
    let named: Vec<_> = named.collect();
    for (at, (key, name)) in named.iter().enumerate() {
        if let Some((_, earlier)) = named[..at].iter().find(|(other, _)| other == key) {
            return Err(error!(
                Invalid,
                "a stripe's member is repeated: {earlier} and {name} are the same"
            ));
        }
    }
    Ok(())
}

/// Refuses one drive under two names, before anything is opened.
pub fn check_distinct(targets: &[Target]) -> Result<()> {
    check_repeats(targets.iter().filter_map(identity))
}

/// Refuses one namespace that is reached by two ways, such as both ports of a drive.
pub fn check_serials(members: &[Member]) -> Result<()> {
    check_repeats(
        members.iter().filter_map(|one| Some((name_of(one)?, one.namespace.name().into()))),
    )
}

/// The name of a PCIe drive, or of a whole NVMe block device.
pub fn name_of(member: &Member) -> Option<NamespaceName> {
    let name = match member.transport().pci_address() {
        Some(_) => name_on(member.namespace.controller(), member.namespace.id()),
        None => Machine::this().namespace_behind(member.file()?.path())?,
    };
    Some(name).filter(|name| !name.serial.is_empty())
}

fn name_on(controller: &Controller, id: u32) -> NamespaceName {
    let data = controller.data();
    NamespaceName { model: data.model.clone(), serial: data.serial.clone(), id }
}

/// Where a namespace is now.
pub enum Found {
    Disk(PathBuf),
    Controller(Arc<Controller>),
}

/// Looks for namespaces among Linux's block devices, and then among the drives that the helper module
/// and VFIO hold. One of those tells its serial number only when it is opened, which resets it, so no
/// more are opened than need be.
pub struct Search {
    disks: Vec<(PathBuf, NamespaceName)>,
    untried: Vec<PciAddress>,
    opened: Vec<Arc<Controller>>,
    refusals: Vec<Error>,
}

impl Search {
    /// The `likely` drives are tried first.
    pub fn new(likely: &[PciAddress]) -> Self {
        let machine = Machine::this();
        let ours = machine.drives().into_iter();
        let ours = ours.filter(|drive| drive.helper_node().or(drive.vfio_node()).is_some());
        let mut untried: Vec<_> = ours.map(|drive| drive.address()).collect();
        untried.sort_by_key(|address| likely.contains(address));
        Self { disks: machine.namespaces(), untried, opened: Vec::new(), refusals: Vec::new() }
    }

    pub fn find(&mut self, wanted: &NamespaceName) -> Result<Found> {
        let disks = self.disks.iter().filter(|(_, name)| name == wanted);
        match disks.map(|(path, _)| path.as_path()).collect::<Vec<&Path>>()[..] {
            [] => {}
            [path] => return Ok(Found::Disk(path.into())),
            [first, second, ..] => {
                let (first, second) = (first.display(), second.display());
                return Err(error!(
                    Invalid,
                    "{wanted} is repeated: it is both {first} and {second}"
                ));
            }
        }
        loop {
            if let Some(found) = self.opened.iter().find(|one| name_on(one, wanted.id) == *wanted) {
                return Ok(Found::Controller(found.clone()));
            }
            let Some(address) = self.untried.pop() else { break };
            match open_controller(&Target::Pci(address), &VolumeOptions::default()) {
                Ok(controller) => self.opened.push(controller),
                Err(error) => self.refusals.push(error),
            }
        }
        let refusals = self.refusals.iter().map(|error| format!("; {}", error.message()));
        Err(error!(Invalid, "{wanted} is missing{}", refusals.collect::<String>())
            .with_help("`nvm-ctl list` shows the drives; connect it if it is remote"))
    }
}
