//! Stacks, and rows that are used in their slots.

use std::{ffi::c_void, mem::MaybeUninit, ptr::NonNull};

use nvm_gpu::{
    Drive, Result, Table, TableOptions,
    raw::{Indices, Output},
};

use crate::{
    boundary::{check_flags, current_gpu, give, guarded, items, required, usage},
    sys::{self, nvm_gather_options, nvm_result, nvm_stack_part},
    tables::move_rows,
};

fn stack_of(parts: &[nvm_stack_part]) -> Result<TableOptions> {
    let tensors = || parts.chunk_by(|one, next| one.tensor == next.tensor);
    if !tensors().zip(0..).all(|(parts, number)| parts[0].tensor == number) {
        return Err(usage("the parts must be of tensor 0, 1 and so on, in that order"));
    }
    let sizes =
        Vec::from_iter(tensors().map(|it| Vec::from_iter(it.iter().map(|part| part.bytes))));
    Ok(TableOptions::stack(&Vec::from_iter(sizes.iter().map(Vec::as_slice))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_table_stack(
    handle: Option<&Drive>,
    parts: *const nvm_stack_part,
    part_count: u64,
    offsets: *const u64,
    rows: u64,
    cache_bytes: u64,
    table: Option<&mut MaybeUninit<*mut Table>>,
) -> nvm_result {
    guarded(|| {
        give(required("table", table)?, || {
            // SAFETY: the caller passes that many of each.
            let (parts, offsets) = unsafe {
                let all = rows.saturating_mul(part_count);
                (items("parts", parts, part_count)?, items("offsets", offsets, all)?)
            };
            let mut options = stack_of(parts)?;
            for row in offsets.chunks(parts.len().max(1)) {
                options.stacked_row(row);
            }
            options.cache(cache_bytes).open(required("handle", handle)?)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_acquire(
    table: Option<&Table>,
    indices: Option<NonNull<c_void>>,
    count: u64,
    slots: Option<NonNull<c_void>>,
    options: Option<NonNull<nvm_gather_options>>,
    stream: *mut c_void,
) -> nvm_result {
    let slots = ("slots", slots);
    // SAFETY: the caller's promise.
    unsafe { move_rows(Table::acquire_raw, table, (indices, count), slots, options, stream) }
}

/// # Safety
/// As for `Table::prefetch_raw`.
unsafe fn prefetch(table: &Table, indices: Indices, place: Output, _waits: bool) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { table.prefetch_raw(indices, place) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_prefetch(
    table: Option<&Table>,
    indices: Option<NonNull<c_void>>,
    count: u64,
    options: Option<NonNull<nvm_gather_options>>,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller's promise. A prefetch writes nothing, and takes only the kind of its memory.
    unsafe { move_rows(prefetch, table, (indices, count), ("indices", indices), options, stream) }
}

#[unsafe(no_mangle)]
extern "C" fn nvm_table_slots(
    table: Option<&Table>,
    tensor: u64,
    flags: u32,
    data: Option<&mut MaybeUninit<*const c_void>>,
    count: Option<&mut MaybeUninit<u64>>,
) -> nvm_result {
    guarded(|| {
        let (table, data) = (required("table", table)?, required("data", data)?);
        let count = required("count", count)?;
        check_flags(flags, sys::NVM_GATHER_HOST, "nvm_gather_flag")?;
        // A forked child must not get as far as CUDA.
        table.ensure_open()?;
        let slots = table.slots_raw((flags == 0).then(current_gpu).transpose()?.as_ref())?;
        let Some(&address) = slots.addresses().get(tensor as usize) else {
            return Err(usage(format!("the table's rows have no tensor {tensor}")));
        };
        data.write(address as *const c_void);
        count.write(slots.count());
        Ok(())
    })
}
