//! Where errors and panics become a result and a message, and pointers become references.

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_void},
    mem::MaybeUninit,
    panic::{self, AssertUnwindSafe},
    ptr::{self, NonNull},
    slice,
};

use nvm_gpu::{Error, ErrorKind, Result, raw::Gpu};
use zerocopy::{FromBytes, IntoBytes};

use crate::sys::{self, nvm_result};

/// More than any options will ever take.
const LARGEST_OPTIONS: u64 = 4096;

// None has a destructor, so an exit handler can still use them.
thread_local! {
    static MESSAGE: Cell<[c_char; 4096]> = const { Cell::new([0; 4096]) };
    static NVME_STATUS: Cell<u32> = const { Cell::new(0) };
    static ERRNO: Cell<c_int> = const { Cell::new(0) };
}

fn result_of(error: &Error) -> nvm_result {
    match error.kind() {
        ErrorKind::Usage => sys::NVM_ERROR_USAGE,
        ErrorKind::Invalid => sys::NVM_ERROR_INVALID,
        ErrorKind::Unsupported => sys::NVM_ERROR_UNSUPPORTED,
        ErrorKind::OutOfMemory => sys::NVM_ERROR_MEMORY,
        ErrorKind::Os => sys::NVM_ERROR_OS,
        ErrorKind::Gpu => sys::NVM_ERROR_GPU,
        ErrorKind::Command(_) => sys::NVM_ERROR_COMMAND,
        ErrorKind::Timeout => sys::NVM_ERROR_TIMEOUT,
        ErrorKind::Controller => sys::NVM_ERROR_CONTROLLER,
        ErrorKind::Index => sys::NVM_ERROR_INDEX,
        _ => sys::NVM_ERROR_INTERNAL,
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvm_result_name(result: nvm_result) -> *const c_char {
    let name: &CStr = match result {
        sys::NVM_SUCCESS => c"NVM_SUCCESS",
        sys::NVM_ERROR_USAGE => c"NVM_ERROR_USAGE",
        sys::NVM_ERROR_INVALID => c"NVM_ERROR_INVALID",
        sys::NVM_ERROR_UNSUPPORTED => c"NVM_ERROR_UNSUPPORTED",
        sys::NVM_ERROR_MEMORY => c"NVM_ERROR_MEMORY",
        sys::NVM_ERROR_OS => c"NVM_ERROR_OS",
        sys::NVM_ERROR_GPU => c"NVM_ERROR_GPU",
        sys::NVM_ERROR_COMMAND => c"NVM_ERROR_COMMAND",
        sys::NVM_ERROR_TIMEOUT => c"NVM_ERROR_TIMEOUT",
        sys::NVM_ERROR_CONTROLLER => c"NVM_ERROR_CONTROLLER",
        sys::NVM_ERROR_INTERNAL => c"NVM_ERROR_INTERNAL",
        sys::NVM_ERROR_INDEX => c"NVM_ERROR_INDEX",
        _ => c"an unknown nvm_result",
    };
    name.as_ptr()
}

/// As many whole characters of `text` as fit a C string of `N` bytes.
pub fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let (text, mut out) = (text.replace('\0', " "), [0; N]);
    let end = (0..N).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    out.as_mut_bytes()[..end].copy_from_slice(&text.as_bytes()[..end]);
    out
}

/// Runs the body of a call.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> nvm_result {
    // Locks do not poison, and queues are made again after any failure, so the objects stay usable.
    let (result, error) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return sys::NVM_SUCCESS,
        Ok(Err(error)) => (result_of(&error), error),
        Err(payload) => {
            let owned = payload.downcast_ref::<String>().map(String::as_str);
            let text = owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            (sys::NVM_ERROR_INTERNAL, usage(format!("a bug in nvm-gpu: {text}")))
        }
    };
    MESSAGE.set(c_text(&error.to_string()));
    NVME_STATUS.set(error.nvme_status().map_or(0, u32::from));
    ERRNO.set(error.raw_os_error().unwrap_or(0));
    result
}

#[unsafe(no_mangle)]
extern "C" fn nvm_last_error() -> *const c_char {
    MESSAGE.with(Cell::as_ptr).cast()
}

#[unsafe(no_mangle)]
extern "C" fn nvm_last_nvme_status() -> u32 {
    NVME_STATUS.get()
}

#[unsafe(no_mangle)]
extern "C" fn nvm_last_errno() -> c_int {
    ERRNO.get()
}

pub fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Usage, message)
}

/// The parameter `name`, unless it is null.
pub fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| usage(format!("`{name}` is a null pointer")))
}

/// The address of a caller's memory, which may be null only if it `is_empty`.
pub fn address(name: &str, pointer: Option<NonNull<c_void>>, is_empty: bool) -> Result<u64> {
    Ok(required(name, pointer.or(is_empty.then(NonNull::dangling)))?.as_ptr() as u64)
}

/// An error if `flags` has bits beyond those `known` of the enum `name`.
pub fn check_flags(flags: u32, known: u32, name: &str) -> Result<()> {
    if flags & !known == 0 {
        Ok(())
    } else {
        Err(usage(format!("{flags:#x} has bits that are no {name}")))
    }
}

/// The `size` field of a structure that can grow.
///
/// # Safety
/// `pointer` must lead to such a structure.
unsafe fn size_field<T>(name: &str, pointer: NonNull<T>) -> Result<usize> {
    // SAFETY: the caller's promise, and that field comes first.
    match unsafe { pointer.cast::<u64>().read() } {
        size @ 16..=LARGEST_OPTIONS => Ok(size as usize),
        size => Err(usage(format!("`{name}->size` is {size}"))
            .with_help(format!("set it to sizeof *{name}"))),
    }
}

/// Reads options that may be of an earlier or a later version than ours.
///
/// # Safety
/// `pointer` must lead to a structure whose first field is its size.
pub unsafe fn growable<T: FromBytes + IntoBytes>(pointer: NonNull<T>) -> Result<T> {
    // SAFETY: the caller's promise.
    let given =
        unsafe { slice::from_raw_parts(pointer.cast().as_ptr(), size_field("options", pointer)?) };
    let (mut options, (known, later)) =
        (T::new_zeroed(), given.split_at(given.len().min(size_of::<T>())));
    if later.iter().any(|&byte: &u8| byte != 0) {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "`options` sets a field that this library is too old for",
        ));
    }
    options.as_mut_bytes()[..known.len()].copy_from_slice(known);
    Ok(options)
}

/// Fills as much of `place` as the caller's version of the structure has. `make` gets that size.
///
/// # Safety
/// `place` must be null, or a structure whose first field is its size.
pub unsafe fn hand_over<T>(
    name: &str,
    place: Option<NonNull<T>>,
    make: impl FnOnce(u64) -> T,
) -> Result<()> {
    let place = required(name, place)?;
    // SAFETY: the caller's promise, and the copy fits both structures.
    unsafe {
        let size = size_field(name, place)?;
        let value = make(size as u64);
        place.cast::<u8>().copy_from(NonNull::from(&value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// Makes an object for the caller to own. If that fails, its place is left null.
pub fn give<T>(place: &mut MaybeUninit<*mut T>, make: impl FnOnce() -> Result<T>) -> Result<()> {
    let place = place.write(ptr::null_mut());
    *place = Box::into_raw(Box::new(make()?));
    Ok(())
}

/// The GPU of this thread's context.
pub fn current_gpu() -> Result<Gpu> {
    #[cfg(feature = "simulator")]
    return Ok(nvm_gpu_sim::shared_gpu());
    // SAFETY: the header has the caller keep its context for as long as what is made in it.
    #[cfg(not(feature = "simulator"))]
    unsafe {
        Gpu::current()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_result_with_its_words() {
        assert_eq!(
            guarded(|| panic!("lost {} ids", std::hint::black_box(1))),
            sys::NVM_ERROR_INTERNAL
        );
        // SAFETY: it is a string that lasts as long as this thread.
        assert_eq!(unsafe { CStr::from_ptr(nvm_last_error()) }, c"a bug in nvm-gpu: lost 1 ids");
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        assert_eq!(c_text::<4>("abé").as_bytes(), b"ab\0\0");
        assert_eq!(c_text::<4>("a").as_bytes(), b"a\0\0\0");
    }
}
