//! The disks under a file.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use super::{Machine, names, read};

/// The block device that a file system is on: a disk, a partition, or one that is built on others.
pub struct BlockDevice(PathBuf);

impl Machine {
    /// The device of a file's file system.
    pub fn block_device_of(&self, file: &File) -> Option<BlockDevice> {
        let number = file.metadata().ok()?.dev();
        if libc::major(number) != 0 {
            return self.block_device(number);
        }
        // btrfs gives its files numbers of its own.
        let path = format!("/sys/class/block/{}", self.mount_source(file)?.strip_prefix("/dev/")?);
        BlockDevice::at(&self.path(path))
    }

    /// The device that has this number.
    pub fn block_device(&self, number: u64) -> Option<BlockDevice> {
        let (major, minor) = (libc::major(number), libc::minor(number));
        BlockDevice::at(&self.path(format!("/sys/dev/block/{major}:{minor}")))
    }

    fn mount_source(&self, file: &File) -> Option<String> {
        let mount = self.field(&format!("/proc/self/fdinfo/{}", file.as_raw_fd()), "mnt_id:")?;
        let table = self.read("/proc/self/mountinfo")?;
        let line = table.lines().find(|line| line.split(' ').next() == Some(&mount))?;
        Some(line.split_once(" - ")?.1.split(' ').nth(1)?.into())
    }
}

impl BlockDevice {
    fn at(path: &Path) -> Option<Self> {
        fs::canonicalize(path).ok().map(Self)
    }

    /// Its name in `/dev`.
    pub fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// The disk that it is, or is a partition of, and its first byte there.
    pub fn on_disk(&self) -> (Self, u64) {
        let start = read(self.0.join("start")).and_then(|sectors| sectors.parse::<u64>().ok());
        match start.zip(self.0.parent()) {
            Some((sectors, disk)) => (Self(disk.into()), sectors * 512),
            None => (Self(self.0.clone()), 0),
        }
    }

    /// The names of the disks at the bottom of all that it is built on.
    pub fn disks(&self) -> Vec<String> {
        let disk = self.on_disk().0;
        let slaves = disk.0.join("slaves");
        let below = names(&slaves).into_iter().filter_map(|name| Self::at(&slaves.join(name)));
        let below: Vec<_> = below.flat_map(|device| device.disks()).collect();
        if below.is_empty() { vec![disk.name()] } else { below }
    }
}
