//! Where errors and panics become a result and a message, and pointers become references.

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_void},
    mem::MaybeUninit,
    panic::{self, AssertUnwindSafe},
    ptr::{self, NonNull},
};

use nvm_gpu::{Error, ErrorKind, Result, raw::Gpu};
use zerocopy::IntoBytes;

use crate::sys::{self, nvm_result};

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

/// An error unless the structure's `size` field shows that its program was built with our headers.
///
/// # Safety
/// `pointer` must lead to a structure whose first field is its size.
unsafe fn check_size<T>(name: &str, pointer: NonNull<T>) -> Result<()> {
    // SAFETY: the caller's promise.
    let size = unsafe { pointer.cast::<u64>().read() };
    if size == size_of::<T>() as u64 {
        return Ok(());
    }
    Err(usage(format!("`{name}->size` is {size}, not {}", size_of::<T>()))
        .with_help(format!("set it to sizeof *{name}, and build with this library's headers")))
}

/// Reads the caller's options.
///
/// # Safety
/// `pointer` must lead to a structure whose first field is its size.
pub unsafe fn sized<T: Copy>(pointer: NonNull<T>) -> Result<T> {
    // SAFETY: the caller's promise, and the structure is a `T` if it has that size.
    unsafe { check_size("options", pointer).map(|()| pointer.read()) }
}

/// Fills the caller's structure. `make` gets the value of its `size` field.
///
/// # Safety
/// `place` must be null, or a structure whose first field is its size.
pub unsafe fn hand_over<T>(
    name: &str,
    place: Option<NonNull<T>>,
    make: impl FnOnce(u64) -> T,
) -> Result<()> {
    let place = required(name, place)?;
    // SAFETY: the caller's promise, and the structure is a `T` if it has that size.
    unsafe { check_size(name, place).map(|()| place.write(make(size_of::<T>() as u64))) }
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

/// The array that the argument `name` points to.
///
/// # Safety
/// Unless `count` is zero, `first` must be null or that many items.
pub unsafe fn items<'a, T>(name: &str, first: *const T, count: u64) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as u64 / size_of::<T>() as u64 {
        return Err(usage(format!("`{name}` cannot have {count} items")));
    }
    let first = required(name, NonNull::new(first.cast_mut()))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { NonNull::slice_from_raw_parts(first, count as usize).as_ref() })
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
