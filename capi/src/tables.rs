//! Tables, and gathering and scattering their rows.

use std::{ffi::c_void, mem::MaybeUninit, ptr::NonNull};

use nvm_gpu::{
    Drive, Result, Stats, Table, TableOptions,
    raw::{Indices, Output},
};

use crate::{
    arrays::counts_of,
    batch::Batch,
    boundary::{address, current_gpu, give, guarded, hand_over, required, sized},
    sys::{self, nvm_array_counts, nvm_gather_options, nvm_result, nvm_stats, nvm_table_options},
};

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_table_open(
    handle: Option<&Drive>,
    options: Option<NonNull<nvm_table_options>>,
    table: Option<&mut MaybeUninit<*mut Table>>,
) -> nvm_result {
    guarded(|| {
        give(required("table", table)?, || {
            // SAFETY: the caller passes an `nvm_table_options`.
            let given = unsafe { sized(required("options", options)?) }?;
            let mut options = TableOptions::new(given.row_bytes);
            if given.rows != 0 {
                options.rows(given.rows);
            }
            if given.cache_bytes != 0 {
                options.cache(given.cache_bytes);
            }
            options.offset(given.offset).open(required("handle", handle)?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_close(table: Option<Box<Table>>) -> nvm_result {
    guarded(|| table.map_or(Ok(()), |table| table.close()))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_rows(table: Option<&Table>) -> u64 {
    table.map_or(0, Table::rows)
}

pub type Call = unsafe fn(&Table, Indices, Output, bool) -> Result<()>;

/// `name` is that of the argument `rows`.
///
/// # Safety
/// The arguments must be as `nvm_gather` describes them.
pub unsafe fn move_rows(
    call: Call,
    table: Option<&Table>,
    (indices, count): (Option<NonNull<c_void>>, u64),
    (name, rows): (&str, Option<NonNull<c_void>>),
    options: Option<NonNull<nvm_gather_options>>,
    stream: *mut c_void,
) -> nvm_result {
    guarded(|| {
        let table = required("table", table)?;
        // SAFETY: the caller passes an `nvm_gather_options`.
        let given = options.map(|options| unsafe { sized(options) }).transpose()?;
        let nvm_gather_options { flags, index_bytes, out_stride, padding_index, .. } =
            given.unwrap_or_default();
        let batch = Batch::new(flags, u32::MAX, index_bytes, count)?;
        let padding = (flags & sys::NVM_GATHER_PADDING != 0).then_some(padding_index as i64);
        let indices = Indices { padding, ..batch.integers("indices", indices)? };
        let rows = address(name, rows, count == 0)?;
        // A forked child must not get as far as CUDA.
        table.ensure_open()?;
        let rows = batch.memory(rows, stream)?;
        let rows = if out_stride == 0 { rows } else { rows.stride(out_stride) };
        // SAFETY: the caller passes a stream and that much memory, and keeps it until the call ends.
        unsafe { call(table, indices, rows, batch.waits()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_gather(
    table: Option<&Table>,
    indices: Option<NonNull<c_void>>,
    count: u64,
    out: Option<NonNull<c_void>>,
    options: Option<NonNull<nvm_gather_options>>,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller's promise.
    unsafe { move_rows(Table::gather_raw, table, (indices, count), ("out", out), options, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_scatter(
    table: Option<&Table>,
    indices: Option<NonNull<c_void>>,
    count: u64,
    rows: Option<NonNull<c_void>>,
    options: Option<NonNull<nvm_gather_options>>,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller's promise.
    unsafe {
        move_rows(Table::scatter_raw, table, (indices, count), ("rows", rows), options, stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_flush(table: Option<&Table>) -> nvm_result {
    guarded(|| required("table", table)?.flush())
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_check(table: Option<&Table>) -> nvm_result {
    guarded(|| required("table", table)?.check())
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_count(
    table: Option<&Table>,
    counts: Option<&mut MaybeUninit<nvm_array_counts>>,
) -> nvm_result {
    guarded(|| {
        required("counts", counts)?.write(counts_of(required("table", table)?.cache_counts()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_table_stats(
    table: Option<&Table>,
    stats: Option<NonNull<nvm_stats>>,
) -> nvm_result {
    guarded(|| {
        let Stats { gpu_cache, page_cache, drive, pinned, .. } =
            required("table", table)?.stats()?;
        // SAFETY: the caller passes an `nvm_stats`.
        unsafe {
            hand_over("stats", stats, |size| nvm_stats {
                size,
                gpu_cache,
                page_cache,
                drive,
                pinned,
            })
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_warm(table: Option<&Table>, pins: std::ffi::c_int) -> nvm_result {
    guarded(|| {
        let table = required("table", table)?;
        // A forked child must not get as far as CUDA.
        table.ensure_open()?;
        table.warm((pins != 0).then(current_gpu).transpose()?.as_ref())
    })
}
