//! NVMe namespaces that Linux offers as block devices, local or remote, by names that last.

use std::{
    fmt, fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use super::{
    Machine,
    sysfs::{names, read},
};
use crate::nvme::spec::text;

/// What a namespace is called on every boot, under any driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceName {
    /// Its controller's model.
    pub model: String,
    /// Its controller's serial number.
    pub serial: String,
    /// Its id.
    pub id: u32,
}

impl fmt::Display for NamespaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "namespace {} of the {} with serial number {}", self.id, self.model, self.serial)
    }
}

/// A partition's directory has none of these files.
fn name_in(directory: &Path) -> Option<NamespaceName> {
    let field = |name: &str| fs::read(directory.join(name)).ok().map(|it| text(it.trim_ascii()));
    let id = read(directory.join("nsid"))?.parse().ok()?;
    Some(NamespaceName { model: field("device/model")?, serial: field("device/serial")?, id })
}

impl Machine {
    /// Each one's node and name. The hidden paths to a shared namespace have no node.
    pub fn namespaces(&self) -> Vec<(PathBuf, NamespaceName)> {
        let blocks = self.path("/sys/block");
        let named = names(&blocks).into_iter().filter_map(|disk| {
            let node = Some(Path::new("/dev").join(&disk)).filter(|node| self.path(node).exists());
            Some((node?, name_in(&blocks.join(disk))?))
        });
        named.collect()
    }

    /// The namespace that a block device is the whole of.
    pub fn namespace_behind(&self, node: &Path) -> Option<NamespaceName> {
        let node = fs::metadata(node).ok().filter(|node| node.file_type().is_block_device())?;
        let (major, minor) = (libc::major(node.rdev()), libc::minor(node.rdev()));
        name_in(&self.path(format!("/sys/dev/block/{major}:{minor}")))
    }
}
