//! Where a volume of files has its blocks on a drive, for GPUs that read them from there.

use std::ops::Range;

use crate::{
    Result,
    file::{SpareBlocks, Version},
    nvme::driver::Namespace,
};

/// What a volume's blocks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// Data, from this LBA of the drive on.
    At(u64),
    /// Zeros, until Linux writes the drive's blocks from this LBA on.
    Unwritten(u64),
    /// The bytes lie past the end of a file that has been truncated.
    Gone,
}

/// Ranges of a volume's blocks, in order. Those between them are zeros.
pub type Extents = Vec<(Range<u64>, Blocks)>;

/// The way from a volume's blocks to those of a namespace with the same block size.
pub trait ExtentMap: Send + Sync {
    /// The namespace.
    fn namespace(&self) -> &Namespace;

    /// The version of the volume's files.
    fn version(&self) -> Version;

    /// The version, once any later write is sure to change it.
    fn settled_version(&self) -> Version;

    /// The files whose blocks may be replaced with no new version.
    fn spare_blocks(&self) -> Result<SpareBlocks> {
        Ok(SpareBlocks::default())
    }

    /// Where the blocks are now, once all that has been written is on the drive.
    fn extents(&self) -> Result<Extents>;
}
