//! Opening a drive, and using it from the CPU.

use std::{
    ffi::{CStr, OsStr, c_char, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    ptr::NonNull,
    slice,
    time::Duration,
};

use nvm_gpu::{
    Result,
    driver::Striping,
    error,
    storage::{Handle, HandleOptions, Selection, Stream},
};

use crate::{
    boundary::{give, guarded, required},
    sys::{self, nvm_open_options, nvm_result},
};

fn parse(options: nvm_open_options) -> Result<HandleOptions> {
    let (nvm_open_options { flags, nsid, timeout_ms }, usual) = (options, HandleOptions::default());
    if flags & !sys::NVM_OPEN_WRITE != 0 {
        return Err(error!(Usage, "{flags:#x} has bits that are no nvm_open_flag"));
    }
    Ok(HandleOptions {
        writable: flags & sys::NVM_OPEN_WRITE != 0,
        namespace: if nsid == 0 { usual.namespace } else { nsid },
        timeout: if timeout_ms == 0 { usual.timeout } else { Duration::from_millis(timeout_ms) },
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_open(
    name: Option<NonNull<c_char>>,
    options: Option<&nvm_open_options>,
    handle: Option<&mut MaybeUninit<*mut Handle>>,
) -> nvm_result {
    guarded(|| {
        give(required("handle", handle)?, || {
            // SAFETY: the caller passes a string.
            let name = unsafe { CStr::from_ptr(required("name", name)?.as_ptr()) };
            let options = parse(options.copied().unwrap_or_default())?;
            Handle::open(OsStr::from_bytes(name.to_bytes()), &options)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_open_stripe(
    names: Option<NonNull<Option<NonNull<c_char>>>>,
    count: u32,
    options: Option<&nvm_open_options>,
    handle: Option<&mut MaybeUninit<*mut Handle>>,
) -> nvm_result {
    guarded(|| {
        give(required("handle", handle)?, || {
            let names = required("names", names)?;
            // First, so that a wild count reads nothing.
            if count > 1 {
                Striping { members: count.into(), unit: Striping::USUAL_UNIT }.check()?;
            }
            let name = |index| {
                // SAFETY: the caller passes `count` pointers, and each that is not null is a string.
                let name = unsafe {
                    CStr::from_ptr(required("a name", names.add(index).read())?.as_ptr())
                };
                Ok(OsStr::from_bytes(name.to_bytes()))
            };
            let names = (0..count as usize).map(name).collect::<Result<Vec<_>>>()?;
            Handle::open_all(&names, &parse(options.copied().unwrap_or_default())?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_close(handle: Option<Box<Handle>>) -> nvm_result {
    guarded(|| handle.map_or(Ok(()), |handle| handle.flush_if_writable()))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_size(handle: Option<&Handle>) -> u64 {
    handle.map_or(0, Handle::bytes)
}

#[unsafe(no_mangle)]
extern "C" fn nvm_block_size(handle: Option<&Handle>) -> u64 {
    handle.map_or(0, Handle::block_bytes)
}

/// The start of a transfer's memory, which may be null only if it has no bytes.
fn start_of(data: Option<NonNull<c_void>>, bytes: u64) -> Result<*mut u8> {
    let data = data.map(NonNull::cast).or((bytes == 0).then(NonNull::dangling));
    Ok(required("data", data)?.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_read(
    handle: Option<&Handle>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    offset: u64,
) -> nvm_result {
    guarded(|| {
        let selection = Selection::range(offset, bytes, start_of(data, bytes)? as u64);
        // SAFETY: the caller passes that many writable bytes, which need not be initialised.
        unsafe { required("handle", handle)?.gather_on_cpu(&selection, &mut || false) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_write(
    handle: Option<&Handle>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    offset: u64,
) -> nvm_result {
    guarded(|| {
        let handle = required("handle", handle)?;
        // First, so that a wild length never becomes a slice.
        Stream::check(handle.drive()?, offset, bytes)?;
        // SAFETY: the caller passes that many bytes.
        handle
            .write(offset, unsafe { slice::from_raw_parts(start_of(data, bytes)?, bytes as usize) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_flush(handle: Option<&Handle>) -> nvm_result {
    guarded(|| required("handle", handle)?.flush())
}
