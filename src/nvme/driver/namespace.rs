//! A namespace that we can use: active, and without metadata.

use std::sync::Arc;

use super::Controller;
use crate::{
    Error, ErrorKind, Result, error,
    nvme::spec::{IDENTIFY_BYTES, NamespaceData, PAGE, Status, admin, namespace_list},
};

/// A namespace of a running controller.
#[derive(Clone)]
pub struct Namespace {
    controller: Arc<Controller>,
    id: u32,
    blocks: u64,
    block_shift: u32,
    boundary: Option<u64>,
    writable: bool,
}

fn no_such_namespace(controller: &Controller, id: u32) -> Error {
    let error = error!(Invalid, "{} has no active namespace {id}", controller.name());
    let Ok(ids) = Namespace::active(controller) else { return error };
    let ids: Vec<_> = ids.iter().take(32).map(u32::to_string).collect();
    if ids.is_empty() {
        return error.with_help("it has none; create and attach one with nvme-cli");
    }
    error.with_help(format!("the active namespaces are: {}", ids.join(", ")))
}

/// An inactive id gives a page of zeros, or an error.
fn identify_if_active(controller: &Controller, id: u32) -> Result<Option<[u8; IDENTIFY_BYTES]>> {
    if id == 0 || id == u32::MAX || id > controller.data().max_nsid {
        return Ok(None);
    }
    let page = match controller.identify(admin::CNS_NAMESPACE, id) {
        Err(error) if error.kind() == ErrorKind::Command(Status::INVALID_NAMESPACE) => {
            return Ok(None);
        }
        page => {
            page.map_err(|error| error.context(format!("namespace {id} of {}", controller.name())))?
        }
    };
    let data = NamespaceData::decode(&page);
    Ok((data.capacity > 0 && data.blocks > 0).then_some(page))
}

impl Namespace {
    /// The ids of a controller's first 1024 active namespaces. They may have gaps.
    pub fn active(controller: &Controller) -> Result<Vec<u32>> {
        match controller.identify(admin::CNS_ACTIVE_LIST, 0) {
            // Controllers before NVMe 1.1 have no such list.
            Err(error) if matches!(error.kind(), ErrorKind::Command(_)) => {
                let ids = 1..=controller.data().max_nsid.min(1024);
                Ok(ids
                    .filter(|&id| matches!(identify_if_active(controller, id), Ok(Some(_))))
                    .collect())
            }
            page => Ok(namespace_list(&page?)),
        }
    }

    /// The identify data of an active namespace, whatever its format.
    pub fn identify(controller: &Controller, id: u32) -> Result<[u8; IDENTIFY_BYTES]> {
        identify_if_active(controller, id)?.ok_or_else(|| no_such_namespace(controller, id))
    }

    /// Opens namespace `id`. Unless it is `writable`, no write reaches the drive.
    pub fn open(controller: &Arc<Controller>, id: u32, writable: bool) -> Result<Self> {
        let name = format!("namespace {id} of {}", controller.name());
        let data = NamespaceData::decode(&Self::identify(controller, id)?);
        let block_shift = u32::from(data.block_shift);
        if !(9..=16).contains(&block_shift) || 1 << block_shift > controller.max_transfer() {
            return Err(error!(Unsupported, "{name} has blocks of 2^{block_shift} bytes")
                .with_help("blocks must be 512 B to 64 KiB, and fit one transfer"));
        }
        if data.metadata != 0 {
            let (block, format, metadata) = (1 << block_shift, data.format, data.metadata);
            let kind = if data.inline_metadata { "inline" } else { "separate" };
            let format = format!("format {format} ({block}+{metadata})");
            return Err(error!(Unsupported, "{name} uses {format}, which has {kind} metadata")
                .with_help("`nvme format` it without metadata (ms:0); that erases it"));
        }
        if data.blocks.leading_zeros() <= block_shift {
            return Err(error!(Controller, "{name} reports an impossible {} blocks", data.blocks));
        }
        if writable && data.write_protected {
            return Err(error!(Invalid, "{name} is write protected"));
        }
        if let Some(export) = controller.export().filter(|_| writable) {
            let why =
                format!("it is exported as /dev/{}, and a file system may be on it", export.disk);
            return Err(error!(Invalid, "cannot write to {}: {why}", controller.name())
                .with_help("write to that device, or to its files"));
        }
        let boundary = match controller.registers.quirks.has_internal_stripes {
            true => controller.max_transfer(),
            false => u64::from(data.boundary) << block_shift,
        };
        let boundary = Some(boundary).filter(|&bytes| bytes.is_power_of_two() && bytes >= PAGE);
        controller.state.lock().readiness.add(id, 1 << block_shift);
        let (controller, blocks) = (controller.clone(), data.blocks);
        Ok(Self { controller, id, blocks, block_shift, boundary, writable })
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        self.controller.name()
    }

    /// Its controller.
    pub fn controller(&self) -> &Arc<Controller> {
        &self.controller
    }

    /// Its id.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The number of blocks.
    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// A block is 2^`block_shift` bytes.
    pub fn block_shift(&self) -> u32 {
        self.block_shift
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> u64 {
        1 << self.block_shift
    }

    /// Whether it was opened for writing.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The power of two whose multiples, in bytes, no read or write should cross.
    pub fn boundary(&self) -> Option<u64> {
        self.boundary
    }

    /// The most bytes in one read or write: a power of two.
    pub fn max_transfer(&self) -> u64 {
        let most = self.controller.max_transfer().min(65536 << self.block_shift);
        self.boundary.map_or(most, |boundary| most.min(boundary))
    }
}
