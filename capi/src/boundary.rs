//! Where errors and panics become a result and a message, and pointers become references.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    mem::MaybeUninit,
    panic::{self, AssertUnwindSafe},
    ptr,
};

use nvm_gpu::{Error, ErrorKind, Result, error};

use crate::sys::{self, nvm_result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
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
        _ => sys::NVM_ERROR_INTERNAL,
    }
}

/// Runs the body of a call.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> nvm_result {
    // Locks do not poison, and queues are made again after any failure, so the objects stay usable.
    let (result, message) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return sys::NVM_SUCCESS,
        Ok(Err(error)) => (result_of(&error), error.to_string()),
        Err(payload) => {
            let owned = payload.downcast_ref::<String>().map(String::as_str);
            let text = owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            (sys::NVM_ERROR_INTERNAL, format!("a bug in nvm-gpu: {text}"))
        }
    };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // A call from an exit handler may come after this thread's storage has gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    result
}

#[unsafe(no_mangle)]
extern "C" fn nvm_last_error() -> *const c_char {
    let gone = c"the thread is ending, and can keep no message".as_ptr();
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(gone)
}

/// The parameter `name`, unless it is null.
pub fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| error!(Usage, "`{name}` is a null pointer"))
}

/// Makes an object for the caller to own. If that fails, its place is left null.
pub fn give<T>(place: &mut MaybeUninit<*mut T>, make: impl FnOnce() -> Result<T>) -> Result<()> {
    let place = place.write(ptr::null_mut());
    *place = Box::into_raw(Box::new(make()?));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_result_with_its_words() {
        assert_eq!(
            guarded(|| panic!("lost {} ids", std::hint::black_box(1))),
            sys::NVM_ERROR_INTERNAL
        );
        // SAFETY: it is a string that lasts until this thread's next failure.
        assert_eq!(unsafe { CStr::from_ptr(nvm_last_error()) }, c"a bug in nvm-gpu: lost 1 ids");
    }
}
