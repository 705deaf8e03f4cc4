//! The path in use, why, and any warnings.

use std::ptr::NonNull;

use nvm_gpu::{Drive, Info, Result, Table};

use crate::{
    boundary::{c_text, guarded, hand_over, required},
    queues::{Queues, path_of},
    sys::{self, nvm_info, nvm_result},
};

/// # Safety
/// `place` must be null, or a structure whose first field is its size.
unsafe fn fill(
    place: Option<NonNull<nvm_info>>,
    Info { path, reason, warnings, .. }: &Info,
) -> Result<()> {
    let info = |size| nvm_info {
        size,
        path: path.map_or(sys::NVM_PATH_AUTO, path_of),
        warning_count: warnings.len() as u32,
        reason: c_text(reason),
        warnings: c_text(&warnings.join("\n")),
    };
    // SAFETY: the caller's promise.
    unsafe { hand_over("info", place, info) }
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
