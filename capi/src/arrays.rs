//! Arrays on a caller's queues.

use std::mem::MaybeUninit;

use nvm_gpu::{
    Result, error,
    storage::array::{
        ArrayId, ArrayShape,
        sys::{nvm_array, nvm_array_counts},
    },
};

use crate::{
    boundary::{guarded, required},
    queues::{Queues, lock},
    sys::{self, nvm_array_options, nvm_result},
};

fn parse(options: nvm_array_options) -> Result<ArrayShape> {
    let nvm_array_options { cache_bytes, offset, bytes, line_bytes, flags } = options;
    if flags & !sys::NVM_ARRAY_WRITE != 0 {
        return Err(error!(Usage, "{flags:#x} has bits that are no nvm_array_flag"));
    }
    Ok(ArrayShape {
        offset,
        bytes: (bytes != 0).then_some(bytes),
        cache_bytes,
        line_bytes: (line_bytes != 0).then_some(line_bytes.into()),
        writable: flags & sys::NVM_ARRAY_WRITE != 0,
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_create(
    queues: Option<&Queues>,
    options: Option<&nvm_array_options>,
    array: Option<&mut MaybeUninit<nvm_array>>,
) -> nvm_result {
    guarded(|| {
        let descriptor = required("array", array)?.write(nvm_array::default());
        let shape = parse(*required("options", options)?)?;
        *descriptor = lock(queues)?.launcher.create_array(&shape)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_flush(queues: Option<&Queues>, array: Option<&nvm_array>) -> nvm_result {
    guarded(|| lock(queues)?.launcher.flush(ArrayId::of(required("array", array)?), &mut || false))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_count(
    queues: Option<&Queues>,
    array: Option<&nvm_array>,
    counts: Option<&mut MaybeUninit<nvm_array_counts>>,
) -> nvm_result {
    guarded(|| {
        let id = ArrayId::of(required("array", array)?);
        required("counts", counts)?.write(lock(queues)?.launcher.counts(id)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_array_close(
    queues: Option<&Queues>,
    array: Option<&mut nvm_array>,
) -> nvm_result {
    guarded(|| {
        let (descriptor, mut state) = (required("array", array)?, lock(queues)?);
        let id = ArrayId::of(descriptor);
        state.launcher.require_no_launch("close")?;
        state.launcher.require_array(id)?;
        *descriptor = nvm_array::default();
        state.launcher.close(id, &mut || false)
    })
}
