//! Files on a drive that `nvm-ctl serve` exports.

use std::{fs::File, sync::Arc};

use super::{
    extent_map::{Blocks, ExtentMap, Extents},
    served,
};
use crate::{
    Result, error,
    file::{self, FileExtent, FileSet, SpareBlocks, Version},
    nvme::{
        driver::Namespace,
        transport::shared::{protocol::MOST_RANGES, socket_directory, socket_path},
    },
    system::{self, Machine},
};

/// The block size of a file's drive, which kernels may count on.
const FILE_BLOCK: u64 = 512;
/// File systems have blocks of a page at most, and joined files start at pages.
const LARGEST_BLOCK: u64 = 4096;

/// Files whose blocks are all on one export.
pub struct ExportedFiles {
    files: Arc<FileSet>,
    namespace: Namespace,
    disk: String,
}

/// The export that is under a file, if one is.
fn export_under(file: &File) -> Option<String> {
    let disks = Machine::this().block_device_of(file)?.disks();
    disks.into_iter().find(|disk| socket_path(disk).is_symlink())
}

impl ExportedFiles {
    /// `None` if no file is on an export, and an error if they are and cannot be read from it. Only a caller
    /// that `is_asking` for that gets a drive's larger blocks in place of a file's.
    pub fn find(files: Arc<FileSet>, is_asking: bool) -> Option<Result<Self>> {
        system::names(socket_directory()).iter().find(|name| name.starts_with("ublkb"))?;
        let mut disk = None;
        let search = |file: &File, _, _| {
            disk = disk.take().or_else(|| export_under(file));
            Ok(())
        };
        files.each_file(search).ok()?;
        let name = files.name().to_owned();
        let found = if files.is_writable() {
            Err(error!(Unsupported, "it is open for writing"))
        } else if files.is_packed() {
            Err(error!(Unsupported, "its files do not follow each other in whole pages"))
        } else {
            Self::open(files, disk.clone()?, is_asking)
        };
        let what = format!("{name} cannot be read directly from /dev/{}", disk?);
        Some(found.map_err(|error| error.context(what)))
    }

    fn open(files: Arc<FileSet>, disk: String, is_asking: bool) -> Result<Self> {
        let ended = || error!(Unsupported, "its server has ended");
        let controller = served::attach(&disk)?.ok_or_else(ended)?;
        let export = controller.export().filter(|export| export.disk == disk).ok_or_else(ended)?;
        let namespace = Namespace::open(&controller, export.namespace, false)?;
        let block = namespace.block_bytes();
        if block > LARGEST_BLOCK {
            return Err(error!(Unsupported, "its drive has blocks of {block} bytes"));
        }
        if block != FILE_BLOCK && !is_asking {
            let why = format!("its drive has blocks of {block} bytes, and a file of {FILE_BLOCK}");
            return Err(error!(
                Unsupported,
                "{why}; naming the direct path gives the file the drive's"
            ));
        }
        let exported = Self { files, namespace, disk };
        exported.extents().map(|_| exported)
    }
}

impl ExtentMap for ExportedFiles {
    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    fn version(&self) -> Version {
        self.files.unverified_version()
    }

    fn settled_version(&self) -> Version {
        self.files.settled_version()
    }

    fn spare_blocks(&self) -> Result<SpareBlocks> {
        SpareBlocks::find(&self.files)
    }

    fn extents(&self) -> Result<Extents> {
        let (block, mut all) = (self.namespace.block_bytes(), Extents::new());
        self.files.each_file(|file, bytes, start| {
            let elsewhere = || error!(Unsupported, "not all of it is on that device");
            let device = Machine::this().block_device_of(file).ok_or_else(elsewhere)?;
            let (disk, partition) = device.on_disk();
            if disk.name() != self.disk {
                let stacked = error!(Unsupported, "device-mapper or md lies between them");
                return Err(if device.disks().contains(&self.disk) {
                    stacked
                } else {
                    elsewhere()
                });
            }
            let blocks = |from: u64, to: u64| {
                (start + from - bytes.start).div_ceil(block)
                    ..(start + to - bytes.start).div_ceil(block)
            };
            let length = file
                .metadata()
                .map_err(|cause| crate::Error::os("cannot get its length", cause))?
                .len();
            let end = length.clamp(bytes.start, bytes.end);
            let found = file::file_extents(file, &device.name(), bytes.start..end, MOST_RANGES)?;
            for FileExtent { bytes, physical, is_unwritten } in found {
                let (blocks, physical) = (blocks(bytes.start, bytes.end), partition + physical);
                let lba = physical / block;
                if physical % block != 0
                    || lba + (blocks.end - blocks.start) > self.namespace.blocks()
                {
                    return Err(error!(
                        Unsupported,
                        "its byte {} is not in a block of the drive", bytes.start
                    ));
                }
                all.push((
                    blocks,
                    if is_unwritten { Blocks::Unwritten(lba) } else { Blocks::At(lba) },
                ));
            }
            all.extend(
                Some((blocks(end, bytes.end), Blocks::Gone))
                    .filter(|(blocks, _)| !blocks.is_empty()),
            );
            if all.len() > MOST_RANGES {
                return Err(error!(Unsupported, "it has over {MOST_RANGES} extents"));
            }
            Ok(())
        })?;
        Ok(all)
    }
}
