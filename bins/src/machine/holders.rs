//! What is using a drive, and would break if the drive were taken from its driver.

use std::{
    collections::BTreeSet,
    fmt,
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use nvm_gpu::{
    Error, Result,
    internals::system::{Machine, PciDrive, names, read},
};

/// One use of a drive. The first field is the node that is used.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// A file system, and where it is mounted.
    Mount(String, String),
    /// Swap space.
    Swap(String),
    /// A block device that is built on it, as by LVM or md.
    Stacked(String, String),
    /// A process that has it open.
    Process(String, String),
    /// Something in the kernel that sysfs does not name, such as ZFS.
    Claim(String),
    /// So many SR-IOV functions, which go when the drive's driver does.
    VirtualFunctions(u32),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mount(node, place) => write!(f, "{node} is mounted on {place}"),
            Self::Swap(node) => write!(f, "{node} is swap"),
            Self::Stacked(node, device) => write!(f, "{node} is part of {device}"),
            Self::Process(node, process) => write!(f, "{node} is open in {process}"),
            Self::Claim(node) => write!(f, "{node} is claimed by a file system or another driver"),
            Self::VirtualFunctions(count) => write!(f, "it has {count} SR-IOV virtual functions"),
        }
    }
}

impl Holder {
    /// How to end this use.
    pub fn remedy(&self) -> String {
        match self {
            Self::Mount(_, place) => format!("unmount {place}"),
            Self::Swap(node) => format!("run `swapoff {node}`"),
            Self::Stacked(_, device) => format!("stop {device}"),
            Self::Process(_, process) => format!("end {process}"),
            Self::Claim(_) => "look for a lazy unmount, or a ZFS or btrfs pool".into(),
            Self::VirtualFunctions(_) => "write 0 to its sriov_numvfs".into(),
        }
    }
}

/// A disk or a partition.
struct Block {
    node: String,
    /// "major:minor".
    number: Option<String>,
    directory: PathBuf,
}

impl Block {
    fn new(directory: PathBuf, name: &str) -> Self {
        Self { node: format!("/dev/{name}"), number: read(directory.join("dev")), directory }
    }

    /// The devices that are built on it.
    fn stacked(&self) -> impl Iterator<Item = Holder> {
        let holders = self.directory.join("holders");
        names(&holders).into_iter().map(move |name| {
            let mapper = |key| read(holders.join(&name).join("dm").join(key));
            let is_lvm = mapper("uuid").is_some_and(|uuid| uuid.starts_with("LVM-"));
            let device = match mapper("name") {
                Some(volume) if is_lvm => format!("LVM volume {volume}"),
                Some(volume) => format!("device-mapper volume {volume}"),
                None if name.starts_with("md") => format!("md array {name}"),
                None => name,
            };
            Holder::Stacked(self.node.clone(), device)
        })
    }
}

/// Whether `path` is `node`, or a link to it.
fn is_node(machine: &Machine, path: &str, node: &str) -> bool {
    let real = |path| fs::canonicalize(machine.path(path)).ok();
    path == node || path.starts_with("/dev/") && real(path).is_some_and(|it| Some(it) == real(node))
}

/// Mounts in our own namespace, or failing that, in the first other one that has any.
fn mounts(machine: &Machine, blocks: &[Block]) -> Vec<Holder> {
    let of = |process: &str, whose: &str| {
        let table = machine.read(format!("/proc/{process}/mountinfo")).unwrap_or_default();
        let mounts = table.lines().filter_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let mut fields = mount.split(' ');
            let (number, place) = (fields.nth(2)?, fields.nth(1)?.replace("\\040", " "));
            // btrfs reports a number of its own, so the source counts too.
            let source = file_system.split(' ').nth(1)?;
            let block = blocks.iter().find(|block| {
                block.number.as_deref() == Some(number) || is_node(machine, source, &block.node)
            })?;
            Some(Holder::Mount(block.node.clone(), format!("{place}{whose}")))
        });
        Some(mounts.collect::<Vec<_>>()).filter(|mounts| !mounts.is_empty())
    };
    let namespace = |process: &str| fs::read_link(machine.path(format!("/proc/{process}/ns/mnt")));
    let mut seen = BTreeSet::from([namespace("self").ok()]);
    let elsewhere = || {
        let mut others = machine.processes().into_iter();
        others.find_map(|pid| {
            seen.insert(namespace(&pid.to_string()).ok()).then_some(())?;
            of(&pid.to_string(), &format!(" for {}", machine.describe_process(pid)))
        })
    };
    of("self", "").or_else(elsewhere).unwrap_or_default()
}

/// Swap space and loop devices.
fn users_by_path(machine: &Machine, block: &Block) -> Vec<Holder> {
    let swaps = machine.read("/proc/swaps").unwrap_or_default();
    let swaps = swaps.lines().filter_map(|line| line.split_whitespace().next());
    let swaps = swaps.filter(|path| is_node(machine, path, &block.node));
    let loops = names(machine.path("/sys/block")).into_iter().filter(|name| {
        let backing = machine.read(format!("/sys/block/{name}/loop/backing_file"));
        backing.is_some_and(|path| is_node(machine, &path, &block.node))
    });
    (swaps.map(|_| Holder::Swap(block.node.clone())))
        .chain(loops.map(|name| Holder::Stacked(block.node.clone(), format!("/dev/{name}"))))
        .collect()
}

fn blocks(drive: &PciDrive) -> Vec<Block> {
    let mut blocks = Vec::new();
    for disk in drive.disks() {
        let directory = drive.machine.path("/sys/block").join(&disk.name);
        let partitions = names(&directory).into_iter().filter(|it| it.starts_with(&disk.name));
        blocks.extend(partitions.map(|name| Block::new(directory.join(&name), &name)));
        blocks.push(Block::new(directory, &disk.name));
    }
    blocks
}

/// The uses that sysfs and procfs show. It opens no device.
pub fn holders(drive: &PciDrive) -> Vec<Holder> {
    let (machine, blocks) = (&drive.machine, blocks(drive));
    let mut holders = if blocks.is_empty() { Vec::new() } else { mounts(machine, &blocks) };
    let mut nodes = drive.nodes();
    for block in &blocks {
        holders.extend(users_by_path(machine, block).into_iter().chain(block.stacked()));
        // Each namespace also has a character device, for passing commands through.
        nodes.extend([block.node.clone().into(), block.node.replace("nvme", "ng").into()]);
    }
    // The module's word covers a process that has closed the node and kept its mapping.
    holders.extend(match drive.helper_node().zip(drive.helper_holder()) {
        Some((node, pid)) => {
            vec![Holder::Process(node.display().to_string(), machine.describe_process(pid))]
        }
        None => (machine.openers(&nodes).into_iter())
            .map(|(node, process)| Holder::Process(node, process))
            .collect(),
    });
    let functions = drive.device().attribute("sriov_numvfs").and_then(|it| it.parse().ok());
    holders.extend(functions.filter(|&count| count > 0).map(Holder::VirtualFunctions));
    holders
}

/// Opens its disks exclusively, so that nothing can mount them while the files are kept. The
/// kernel refuses that if anything has a claim on a disk or a partition, even out of our sight.
pub fn claim(drive: &PciDrive) -> Result<std::result::Result<Vec<File>, Holder>> {
    let mut files = Vec::new();
    for disk in drive.disks().iter().filter(|disk| disk.bytes > 0) {
        let node = format!("/dev/{}", disk.name);
        let path = drive.machine.path(Path::new(&node));
        match OpenOptions::new().read(true).custom_flags(nix::libc::O_EXCL).open(path) {
            Ok(file) => files.push(file),
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {
                return Ok(Err(Holder::Claim(node)));
            }
            Err(cause) => {
                return Err(Error::os(format!("cannot tell whether {node} is in use"), cause)
                    .with_help("run as root, with the host's /dev"));
            }
        }
    }
    Ok(Ok(files))
}
