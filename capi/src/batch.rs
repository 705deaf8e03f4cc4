//! What gathers, scatters and ranges have in common: their flags, their integers and their memory.

use std::{ffi::c_void, ptr::NonNull};

use nvm_gpu::{
    Result,
    raw::{Indices, Output, Stream},
};

use crate::{
    boundary::{address, check_flags, current_gpu},
    sys,
};

const FLAGS: u32 = sys::NVM_GATHER_HOST
    | sys::NVM_GATHER_ASYNC
    | sys::NVM_GATHER_UNSIGNED
    | sys::NVM_GATHER_PADDING;

pub struct Batch {
    flags: u32,
    index_bytes: u32,
    count: u64,
}

impl Batch {
    /// `flags` must be among those that are `allowed`.
    pub fn new(flags: u32, allowed: u32, index_bytes: u32, count: u64) -> Result<Self> {
        check_flags(flags, FLAGS & allowed, "nvm_gather_flag")?;
        Ok(Self { flags, index_bytes: if index_bytes == 0 { 8 } else { index_bytes }, count })
    }

    pub fn waits(&self) -> bool {
        self.flags & sys::NVM_GATHER_ASYNC == 0
    }

    /// The list that the argument `name` points to.
    pub fn integers(&self, name: &str, first: Option<NonNull<c_void>>) -> Result<Indices> {
        let Self { flags, index_bytes: bytes, count } = *self;
        let (address, signed) =
            (address(name, first, count == 0)?, flags & sys::NVM_GATHER_UNSIGNED == 0);
        Ok(Indices { address, count, stride: bytes.into(), bytes, signed, padding: None })
    }

    /// The caller's memory at `address`.
    pub fn memory(&self, address: u64, stream: *mut c_void) -> Result<Output> {
        Ok(match self.flags & sys::NVM_GATHER_HOST {
            0 => Output::device(current_gpu()?, Stream(stream as usize), address),
            _ => Output::host(address),
        })
    }
}
