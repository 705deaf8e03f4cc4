//! The path in use, why, and any warnings.

use std::ptr::NonNull;

use nvm_gpu::{Drive, Info, Result, Table};

use crate::{
    boundary::{c_text, guarded, required, size_field},
    queues::{Queues, path_of},
    sys::{self, nvm_info, nvm_result},
};

/// Fills as much of `place` as the caller's version of the structure has.
///
/// # Safety
/// `place` must be null, or a structure whose first field is its size.
unsafe fn fill(
    place: Option<NonNull<nvm_info>>,
    Info { path, reason, warnings, .. }: &Info,
) -> Result<()> {
    let place = required("info", place)?;
    // SAFETY: the caller's promise.
    let size = unsafe { size_field("info", place) }?;
    let info = nvm_info {
        size: size as u64,
        path: path.map_or(sys::NVM_PATH_AUTO, path_of),
        warning_count: warnings.len() as u32,
        reason: c_text(reason),
        warnings: c_text(&warnings.join("\n")),
    };
    // SAFETY: both have that many bytes.
    unsafe {
        place.cast::<u8>().copy_from(NonNull::from(&info).cast(), size.min(size_of_val(&info)))
    };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_drive_info(
    handle: Option<&Drive>,
    info: Option<NonNull<nvm_info>>,
) -> nvm_result {
    // SAFETY: the caller passes an `nvm_info`.
    guarded(|| unsafe { fill(info, &required("handle", handle)?.info()?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_table_info(
    table: Option<&Table>,
    info: Option<NonNull<nvm_info>>,
) -> nvm_result {
    // SAFETY: the caller passes an `nvm_info`.
    guarded(|| unsafe { fill(info, &required("table", table)?.info()?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_queues_info(
    queues: Option<&Queues>,
    info: Option<NonNull<nvm_info>>,
) -> nvm_result {
    // SAFETY: the caller passes an `nvm_info`.
    guarded(|| unsafe { fill(info, Queues::get(queues)?.queues.info()) })
}
