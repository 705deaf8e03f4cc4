//! Arrays on a caller's queues.

use std::mem::MaybeUninit;

use nvm_gpu::{Array, ArrayCounts, ArrayOptions, Result};

use crate::{
    boundary::{check_flags, guarded, required, usage},
    queues::{Queues, descriptor},
    sys::{self, nvm_array, nvm_array_counts, nvm_array_options, nvm_result},
};

pub fn counts_of(
    ArrayCounts { hits, misses, evictions, write_backs, .. }: ArrayCounts,
) -> nvm_array_counts {
    nvm_array_counts { hits, misses, evictions, write_backs }
}

fn parse(given: nvm_array_options) -> Result<ArrayOptions> {
    check_flags(given.flags, sys::NVM_ARRAY_WRITE, "nvm_array_flag")?;
    let mut options = ArrayOptions::new(given.cache_bytes);
    options.offset(given.offset).write(given.flags & sys::NVM_ARRAY_WRITE != 0);
    if given.bytes != 0 {
        options.size(given.bytes);
    }
    if given.line_bytes != 0 {
        options.line_size(given.line_bytes.into());
    }
    Ok(options)
}

fn key(array: &nvm_array) -> (u32, u32) {
    (array.drive.owner, array.drive.array_serial)
}

fn find(queues: Option<&Queues>, array: Option<&nvm_array>) -> Result<Array> {
    let found = Queues::get(queues)?.arrays.lock().get(&key(required("array", array)?)).cloned();
    found.ok_or_else(|| usage("these queues have no such array: it is closed, or another's"))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_create(
    queues: Option<&Queues>,
    options: Option<&nvm_array_options>,
    array: Option<&mut MaybeUninit<nvm_array>>,
) -> nvm_result {
    guarded(|| {
        let place = required("array", array)?.write(nvm_array::default());
        let (options, own) = (parse(*required("options", options)?)?, Queues::get(queues)?);
        let array = own.queues.array(&options)?;
        *place = descriptor(own.queues.array_arg(&array)?.as_bytes());
        own.arrays.lock().insert(key(place), array);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_flush(queues: Option<&Queues>, array: Option<&nvm_array>) -> nvm_result {
    guarded(|| find(queues, array)?.flush())
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_count(
    queues: Option<&Queues>,
    array: Option<&nvm_array>,
    counts: Option<&mut MaybeUninit<nvm_array_counts>>,
) -> nvm_result {
    guarded(|| {
        required("counts", counts)?.write(counts_of(find(queues, array)?.counts()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_close(
    queues: Option<&Queues>,
    array: Option<&mut nvm_array>,
) -> nvm_result {
    guarded(|| {
        let (place, own) = (required("array", array)?, Queues::get(queues)?);
        let array = find(queues, Some(place))?;
        let closed = array.clone().close();
        // It is closed even by a failure, unless the call was refused.
        if own.queues.array_arg(&array).is_err() {
            own.arrays.lock().remove(&key(place));
            *place = nvm_array::default();
        }
        closed
    })
}
