//! A volume: its members, and the map from its blocks to theirs.

use std::{ops::Range, sync::Arc};

use super::{Bounds, ExtentMap, Striping};
use crate::{
    Result, error,
    file::{FileSet, OpenFile},
    nvme::{
        dma::{Contiguity, DmaMemory, Length},
        driver::{Controller, Namespace},
        spec::PAGE,
        transport::{DriveKind, Transport},
    },
    units::Bytes,
};

/// One of the drives under a volume.
#[derive(Clone)]
pub struct Member {
    /// The member's namespace.
    pub namespace: Namespace,
    /// The files or the block device that the software controller serves as that namespace.
    pub files: Option<Arc<FileSet>>,
    /// If its files are on an exported drive: their blocks there, or why a GPU cannot read those.
    pub on_drive: Option<Result<Arc<dyn ExtentMap>>>,
}

impl Member {
    /// One that is no file.
    pub fn of(namespace: Namespace) -> Self {
        Self { namespace, files: None, on_drive: None }
    }

    /// The bytes that it holds. A file's last block may be only partly among them.
    fn bytes(&self) -> u64 {
        let whole = self.namespace.blocks() << self.namespace.block_shift();
        self.files.as_ref().map_or(whole, |files| files.bytes())
    }

    /// The file or block device, if the member is all of one.
    pub fn file(&self) -> Option<&OpenFile> {
        self.files.as_ref()?.only_file()
    }

    /// The way to its controller.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        self.namespace.controller().transport()
    }
}

/// Where a volume keeps its bytes. Another layout is another variant, and another arm of `locate`.
#[derive(Clone, Copy, PartialEq)]
enum AddressMap {
    /// The volume is the whole of its one member.
    Identity,
    Striped(Striping),
}

/// Consecutive bytes of a volume that are also consecutive on one member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The member's index.
    pub member: usize,
    /// Where they start on it.
    pub offset: u64,
    /// How many there are.
    pub bytes: u64,
}

/// A single drive or a stripe. All members are of one kind, and have one block size.
#[derive(Clone)]
pub struct Volume {
    name: String,
    members: Vec<Member>,
    map: AddressMap,
    bytes: u64,
}

impl From<Member> for Volume {
    fn from(member: Member) -> Self {
        let (name, bytes) = (member.namespace.name().into(), member.bytes());
        Self { name, members: vec![member], map: AddressMap::Identity, bytes }
    }
}

impl Volume {
    /// Stripes drives. It holds `bytes`, or as many whole rows of units as the smallest has room for.
    pub fn striped(members: Vec<Member>, unit: u64, bytes: Option<u64>) -> Result<Self> {
        let striping = Striping { members: members.len() as u64, unit };
        striping.check()?;
        let (first, row) = (&members[0], unit * striping.members);
        if let Some(bytes) = bytes.filter(|&bytes| bytes == 0 || !bytes.is_multiple_of(row)) {
            return Err(error!(Invalid, "a stripe of {bytes} bytes is not whole rows of {row}"));
        }
        let needed = bytes.map_or(unit, |bytes| bytes / striping.members);
        let traits = |one: &Member| (one.transport().kind(), one.namespace.block_bytes());
        let (other, (other_kind, other_block)) = (first.namespace.name(), traits(first));
        for member in &members {
            let ((kind, block), size) = (traits(member), member.bytes());
            let why = if kind != other_kind {
                format!("it is of the kind {kind}, and {other} of the kind {other_kind}")
            } else if block != other_block {
                format!("it has blocks of {block} bytes, and {other} of {other_block}")
            } else if block > unit {
                format!("its blocks of {block} bytes are larger than the unit of {unit}")
            } else if size < needed {
                format!("it has {size} bytes, and each member needs {needed}")
            } else {
                continue;
            };
            return Err(error!(Invalid, "cannot stripe {}: {why}", member.namespace.name()));
        }
        let rows = members.iter().map(Member::bytes).min().map_or(0, |size| size / unit);
        let bytes = bytes.or(rows.checked_mul(row).filter(|bytes| bytes.leading_zeros() > 0));
        let bytes =
            bytes.ok_or_else(|| error!(Invalid, "a stripe must hold less than 2^63 bytes"))?;
        let names: Vec<_> = members.iter().map(|member| member.namespace.name()).collect();
        let name = format!("stripe({})", names.join(", "));
        Ok(Self { name, members, map: AddressMap::Striped(striping), bytes })
    }

    /// The longest extent that starts at byte `offset`, and crosses no I/O boundary of its member.
    pub fn locate(&self, offset: u64) -> Extent {
        let (member, offset, bytes) = match self.map {
            AddressMap::Identity => (0, offset, u64::MAX - offset),
            AddressMap::Striped(striping) => striping.locate(offset),
        };
        let boundary = self.members[member].namespace.boundary();
        Extent { member, offset, bytes: boundary.map_or(bytes, |it| bytes.min(it - offset % it)) }
    }

    /// The extents that make up a range of bytes, in order.
    pub fn extents(&self, mut range: Range<u64>) -> impl Iterator<Item = Extent> {
        std::iter::from_fn(move || {
            let extent = (!range.is_empty()).then(|| self.locate(range.start))?;
            let bytes = extent.bytes.min(range.end - range.start);
            range.start += bytes;
            Some(Extent { bytes, ..extent })
        })
    }

    /// Whether each of its LBAs is the same LBA of its one member.
    pub fn is_identity(&self) -> bool {
        self.map == AddressMap::Identity
    }

    /// The I/O boundary of a single drive, if it has one.
    pub fn boundary(&self) -> Option<u64> {
        self.members[0].namespace.boundary().filter(|_| self.is_identity())
    }

    /// The volume's layout, if it is a stripe.
    pub fn striping(&self) -> Option<Striping> {
        if let AddressMap::Striped(striping) = self.map { Some(striping) } else { None }
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The drives under it, in order.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Each member's controller.
    pub fn controllers(&self) -> impl Iterator<Item = &Arc<Controller>> {
        self.members.iter().map(|member| member.namespace.controller())
    }

    /// Each member's transport.
    pub fn transports(&self) -> impl Iterator<Item = &Arc<dyn Transport>> {
        self.members.iter().map(Member::transport)
    }

    /// The file set of each member that has one.
    pub fn file_sets(&self) -> impl Iterator<Item = &Arc<FileSet>> {
        self.members.iter().filter_map(|member| member.files.as_ref())
    }

    /// The file or block device of each member that is all of one.
    pub fn files(&self) -> impl Iterator<Item = &OpenFile> {
        self.members.iter().filter_map(Member::file)
    }

    /// If it has files on an exported drive: their blocks there, or why a GPU cannot read those.
    pub fn on_drive(&self) -> Option<Result<Arc<dyn ExtentMap>>> {
        let found = self.members.iter().find_map(|member| member.on_drive.clone())?;
        let striped =
            || error!(Unsupported, "a stripe of files cannot be read directly from their drives");
        Some(if self.is_identity() { found } else { Err(striped()) })
    }

    /// The kind of its members, for reports.
    pub fn kind(&self) -> DriveKind {
        self.members[0].transport().kind()
    }

    /// Whether any member's DMA crosses a PCIe bus.
    pub fn crosses_pcie(&self) -> bool {
        self.transports().any(|transport| transport.crosses_pcie())
    }

    /// Whether any member can write the memory of a real GPU, given GPUDirect RDMA.
    pub fn writes_gpu_memory(&self) -> bool {
        self.transports().any(|transport| transport.writes_gpu_memory())
    }

    /// The bytes that it holds. A file's last block may be only partly among them.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The number of blocks. Even an empty file has one, by which queues prove their path.
    pub fn blocks(&self) -> u64 {
        self.bytes.div_ceil(self.block_bytes()).max(1)
    }

    /// A block is 2^`block_shift` bytes.
    pub fn block_shift(&self) -> u32 {
        self.members[0].namespace.block_shift()
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> u64 {
        1 << self.block_shift()
    }

    /// Whether it was opened for writing.
    pub fn is_writable(&self) -> bool {
        self.members.iter().all(|member| member.namespace.is_writable())
    }

    /// The most bytes in one command: a power of two.
    pub fn max_transfer(&self) -> u64 {
        let limits = self.members.iter().map(|member| member.namespace.max_transfer());
        limits.chain(self.striping().map(|striping| striping.unit)).fold(u64::MAX, u64::min)
    }

    /// An error unless `blocks` blocks from `lba` all exist.
    pub fn check_blocks(&self, lba: u64, blocks: u64) -> Result<()> {
        let (name, all) = (&self.name, self.blocks());
        if lba.checked_add(blocks).is_some_and(|end| end <= all) {
            return Ok(());
        }
        let volume =
            format!("{name}, which has {all} blocks ({})", Bytes(all << self.block_shift()));
        Err(error!(Invalid, "{blocks} blocks from block {lba} reach past the end of {volume}"))
    }

    /// The volume's size, for checks against it.
    pub fn bounds(&self) -> Bounds<'_> {
        Bounds { name: &self.name, bytes: self.bytes }
    }

    /// An error unless `length` bytes at `offset` all exist.
    pub fn check_bytes(&self, offset: u64, length: u64) -> Result<()> {
        self.bounds().check(offset, length)
    }

    /// Zeroed host memory that every member can read and write.
    pub fn allocate(&self, length: Length, contiguity: Contiguity) -> Result<DmaMemory> {
        let capacity = length.padded(PAGE)?;
        let mut dma = self.members[0].transport().allocate(capacity, contiguity)?;
        for transport in self.transports().skip(1) {
            dma.mappings.push(transport.map_host(&dma.memory, capacity, contiguity)?);
        }
        Ok(dma)
    }

    /// Tells every member that I/O is about to start. If one refuses, none is left expecting it.
    pub fn begin_io(&self) -> Result<()> {
        self.transports().enumerate().try_for_each(|(begun, transport)| {
            // The error to report is the first.
            let undo = |_: &_| self.transports().take(begun).for_each(|it| drop(it.end_io()));
            transport.begin_io().inspect_err(undo)
        })
    }

    /// Tells every member that the I/O which `begin_io` announced is over.
    pub fn end_io(&self) -> Result<()> {
        self.transports().map(|transport| transport.end_io()).fold(Ok(()), Result::and)
    }

    /// An error that names the first controller that has failed or is gone.
    pub fn check_health(&self) -> Result<()> {
        self.controllers()
            .try_for_each(|one| one.check_health().map_err(|error| error.context(one.name())))
    }

    /// Shuts every controller down, even after one has failed to.
    pub fn shut_down(&self) -> Result<()> {
        self.controllers().map(|controller| controller.shut_down()).fold(Ok(()), Result::and)
    }
}
