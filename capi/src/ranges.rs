//! Batches of byte ranges.

use std::{ffi::c_void, ptr::NonNull};

use nvm_gpu::{
    Drive, Result,
    raw::{Output, Ranges},
};

use crate::{
    batch::Batch,
    boundary::{address, guarded, required, sized},
    sys::{self, nvm_ranges, nvm_result},
};

type Call = unsafe fn(&Drive, Ranges, Output, bool) -> Result<()>;

/// # Safety
/// The arguments must be as `nvm_read_ranges` describes them.
unsafe fn move_ranges(
    call: Call,
    handle: Option<&Drive>,
    ranges: Option<NonNull<nvm_ranges>>,
    (data, capacity): (Option<NonNull<c_void>>, u64),
    stream: *mut c_void,
) -> nvm_result {
    guarded(|| {
        let drive = required("handle", handle)?;
        // SAFETY: the caller passes an `nvm_ranges`.
        let given = unsafe { sized(required("ranges", ranges)?) }?;
        let batch =
            Batch::new(given.flags, !sys::NVM_GATHER_PADDING, given.index_bytes, given.count)?;
        let list = |name, start: u64| batch.integers(name, NonNull::new(start as _));
        let places = (given.places != 0).then(|| list("places", given.places)).transpose()?;
        let (offsets, lengths) = (list("offsets", given.offsets)?, list("lengths", given.lengths)?);
        // A forked child must not get as far as CUDA.
        drive.ensure_open()?;
        let data = batch.memory(address("data", data, capacity == 0)?, stream)?;
        // SAFETY: the caller passes a stream and that much memory, and keeps it until the call ends.
        unsafe { call(drive, Ranges { offsets, lengths, places, capacity }, data, batch.waits()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_read_ranges(
    handle: Option<&Drive>,
    ranges: Option<NonNull<nvm_ranges>>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller's promise.
    unsafe { move_ranges(Drive::read_ranges_raw, handle, ranges, (data, bytes), stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_write_ranges(
    handle: Option<&Drive>,
    ranges: Option<NonNull<nvm_ranges>>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller's promise.
    unsafe { move_ranges(Drive::write_ranges_raw, handle, ranges, (data, bytes), stream) }
}

#[unsafe(no_mangle)]
extern "C" fn nvm_check(handle: Option<&Drive>) -> nvm_result {
    guarded(|| required("handle", handle)?.check())
}
