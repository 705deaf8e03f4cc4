//! Where a file system keeps a file's bytes on its device (FIEMAP).

use std::{
    fs::File,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use linux_raw_sys::general::{
    FS_COMPR_FL, FS_ENCRYPT_FL, FS_INLINE_DATA_FL, FS_JOURNAL_DATA_FL, FS_VERITY_FL,
    FS_XFLAG_REALTIME, fsxattr,
};
use nix::{
    sys::statfs::{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs},
    unistd::{Whence, lseek},
};
use zerocopy::{FromBytes, FromZeros};

use crate::{Error, Result, error, system::Machine};

/// Linux's `struct fiemap`.
#[derive(FromBytes)]
#[repr(C)]
struct Query {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    reserved: u32,
}

/// Linux's `struct fiemap_extent`.
#[derive(FromBytes)]
#[repr(C)]
struct Found {
    logical: u64,
    physical: u64,
    length: u64,
    reserved: [u64; 2],
    flags: [u32; 4],
}

#[derive(FromBytes)]
#[repr(C)]
struct Batch(Query, [Found; 512]);

const FIEMAP_FLAG_SYNC: u32 = 1;
const EXTENT_LAST: u32 = 0x1;
const EXTENT_UNWRITTEN: u32 = 0x800;
const EXTENT_MERGED: u32 = 0x1000;
const EXTENT_SHARED: u32 = 0x2000;
/// Any other flag says that the bytes are not simply in their blocks.
const HARMLESS: u32 = EXTENT_LAST | EXTENT_UNWRITTEN | EXTENT_MERGED;

/// The inode flags of `FS_IOC_GETFLAGS` that rule out reading its blocks.
const NOT_PLAIN: [(u32, &str); 5] = [
    (FS_COMPR_FL, "it is compressed"),
    (FS_ENCRYPT_FL, "it is encrypted"),
    (FS_JOURNAL_DATA_FL, "its data goes through the journal"),
    (FS_VERITY_FL, "fs-verity must check its data"),
    (FS_INLINE_DATA_FL, "its data is inline"),
];

nix::ioctl_readwrite!(fiemap, b'f', 11, Query);
nix::ioctl_read!(inode_flags, b'f', 1, libc::c_long);
nix::ioctl_read!(extended_flags, b'X', 31, fsxattr);

/// Bytes that are consecutive both in a file and on its device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileExtent {
    /// Where they are in the file.
    pub bytes: Range<u64>,
    /// Where they start on the device.
    pub physical: u64,
    /// Whether they read as zeros, whatever the device holds.
    pub is_unwritten: bool,
}

/// An error unless the file's extents lead to its very bytes on the device called `device`.
fn check_plain(file: &File, device: &str) -> Result<()> {
    let failed = |cause| Error::os("cannot ask its file system", cause);
    let (kind, mut flags) = (fstatfs(file).map_err(failed)?.filesystem_type(), 0);
    // SAFETY: the structure holds only integers.
    let mut extended: fsxattr = unsafe { std::mem::zeroed() };
    if ![EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC].contains(&kind) {
        return Err(error!(Unsupported, "its file system is neither ext4 nor XFS"));
    }
    // SAFETY: each call fills just its argument.
    unsafe {
        inode_flags(file.as_raw_fd(), &mut flags)
            .and(extended_flags(file.as_raw_fd(), &mut extended))
    }
    .map_err(failed)?;
    let options =
        Machine::this().read(format!("/proc/fs/ext4/{device}/options")).unwrap_or_default();
    let reasons = NOT_PLAIN.map(|(flag, why)| (flags as u32 & flag != 0, why)).into_iter().chain([
        (options.lines().any(|option| option == "data=journal"), NOT_PLAIN[2].1),
        (extended.fsx_xflags & FS_XFLAG_REALTIME != 0, "it is on XFS's real-time device"),
    ]);
    reasons.filter(|(holds, _)| *holds).try_for_each(|(_, why)| Err(error!(Unsupported, "{why}")))
}

/// Calls `visit` with each extent within `bytes` and its flags, until that returns false.
fn each_extent(
    file: &File,
    bytes: Range<u64>,
    flags: u32,
    mut visit: impl FnMut(FileExtent, u32) -> Result<bool>,
) -> Result<()> {
    let (mut batch, mut start) = (Batch::new_zeroed(), bytes.start);
    while start < bytes.end {
        let (length, room) = (bytes.end - start, batch.1.len() as u32);
        batch.0 = Query { start, length, flags, found: 0, room, reserved: 0 };
        // SAFETY: the query is followed by room for as many extents as it says.
        unsafe { fiemap(file.as_raw_fd(), (&raw mut batch).cast()) }
            .map_err(|cause| Error::os("cannot get its extents", cause))?;
        let found = &batch.1[..batch.0.found as usize];
        for &Found { logical, physical, length, flags: [flags, ..], .. } in found {
            let bytes = logical.max(start)..(logical + length).min(bytes.end);
            let (physical, is_unwritten) =
                (physical + (bytes.start - logical), flags & EXTENT_UNWRITTEN != 0);
            if !bytes.is_empty() && !visit(FileExtent { bytes, physical, is_unwritten }, flags)? {
                return Ok(());
            }
        }
        let last = found.last().filter(|last| last.flags[0] & EXTENT_LAST == 0);
        start = last.map_or(bytes.end, |last| last.logical + last.length);
    }
    Ok(())
}

/// The length of all of a file's extents, with those past its end.
pub(super) fn mapped_bytes(file: &File) -> Result<u64> {
    let mut sum = 0;
    each_extent(file, 0..i64::MAX as u64, 0, |extent, _| {
        sum += extent.bytes.end - extent.bytes.start;
        Ok(true)
    })?;
    Ok(sum)
}

/// How many of a file's `bytes` have been written.
pub fn written_bytes(file: &File, bytes: Range<u64>) -> Result<u64> {
    let count = |flags| {
        let mut sums = [0, 0];
        let add = |extent: FileExtent, _| {
            sums[usize::from(extent.is_unwritten)] += extent.bytes.end - extent.bytes.start;
            Ok(true)
        };
        each_extent(file, bytes.clone(), flags, add).map(|()| sums)
    };
    match count(0)? {
        [written, 0] => Ok(written),
        // An extent is unwritten until its dirty pages have reached it.
        _ => Ok(count(FIEMAP_FLAG_SYNC)?[0]),
    }
}

/// The extents within `bytes` of a file on the block device called `device`, once all that has been written
/// to it is there. What lies between them is a hole. It stops when it has more than `most`.
pub fn file_extents(
    file: &File,
    device: &str,
    bytes: Range<u64>,
    most: usize,
) -> Result<Vec<FileExtent>> {
    check_plain(file, device)?;
    // These take the inode's lock on ext4 and on XFS, and so wait for a write or a truncation that has
    // set the file's times, and not yet changed its data.
    let _ = (lseek(file, 0, Whence::SeekHole), file.read_at(&mut [], 0));
    let mut extents = Vec::new();
    each_extent(file, bytes, FIEMAP_FLAG_SYNC, |extent, flags| {
        // A direct write to shared blocks goes to new ones, which replace them when it ends. Nothing
        // above waits for that, and neither the lease nor the file's times would show it.
        if flags & EXTENT_SHARED != 0 {
            return Err(error!(Unsupported, "it shares blocks with another file (a reflink)"));
        }
        if flags & !HARMLESS != 0 {
            let (byte, why) = (extent.bytes.start, "it is inline, encoded or still being written");
            return Err(error!(Unsupported, "its byte {byte} has no plain block: {why}"));
        }
        extents.push(extent);
        Ok(extents.len() <= most)
    })?;
    Ok(extents)
}
