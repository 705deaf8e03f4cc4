//! Loading many arrays at once, as a model's tensors are.

use super::Drive;
use crate::{
    Result,
    engine::{
        load::{self, Array, Runs, Strided},
        memory::Output,
    },
    file::Version,
};

impl Drive {
    /// The files' version now, for a load that takes several calls.
    pub(super) fn version(&self) -> Result<Version> {
        let drive = self.shared.get()?;
        drive.refresh(&drive.whole)
    }

    /// An error if another program may have written the files since that version.
    pub(super) fn check_unchanged(&self, since: &Version) -> Result<()> {
        self.shared.get()?.check_unchanged(since)
    }

    /// Fills many arrays in any memory, in the drive's order, and waits for them. Unless its policy is
    /// [`PageCache::Bypass`](crate::PageCache::Bypass), a file's bytes go through the page cache, where the next load finds them.
    ///
    /// `progress` gets the bytes that have arrived, and those that there are, after every 256 MiB and at
    /// the end. Its error ends the load. So does another program that writes the files meanwhile.
    ///
    /// # Safety
    /// Each array must have room for its runs, and overlap no other. The output's
    /// stream must be live. If the call is interrupted, GPU memory may be written until the output's
    /// owner is dropped.
    pub unsafe fn load_raw(
        &self,
        arrays: &[Runs],
        out: Output,
        progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let (drive, threads) = (self.shared.get()?, self.options.thread_count()?);
        let arrays = arrays.iter().map(|runs| Array::listed(runs, drive.storage()));
        // SAFETY: the caller's promise.
        unsafe { load::load(&drive, arrays.collect::<Result<_>>()?, out, threads, progress) }
    }

    /// Does what [`Drive::load_raw`] does, for arrays that strides describe. Its memory does not grow with the
    /// number of their runs.
    ///
    /// # Safety
    /// As for [`Drive::load_raw`].
    pub unsafe fn load_strided_raw(
        &self,
        arrays: &[Strided],
        out: Output,
        progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let (drive, threads) = (self.shared.get()?, self.options.thread_count()?);
        let arrays = arrays.iter().map(|array| Array::strided(array, drive.storage()));
        // SAFETY: the caller's promise.
        unsafe { load::load(&drive, arrays.collect::<Result<_>>()?, out, threads, progress) }
    }
}
