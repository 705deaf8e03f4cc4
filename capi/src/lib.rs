//! The C interface. `include/nvm/nvm.h` says what each call does, and what its caller promises:
//! that a pointer is null, or is what the header calls it.

mod arrays;
mod batch;
mod boundary;
mod checkpoints;
mod commands;
mod handle;
mod info;
mod queues;
mod ranges;
#[rustfmt::skip]
mod sys;
mod slots;
mod tables;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn nvm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
