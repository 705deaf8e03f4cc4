//! Opening a drive, and reading and writing its bytes.

use std::{
    ffi::{CStr, OsStr, c_char, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    ptr::NonNull,
    slice,
    time::Duration,
};

use nvm_gpu::{
    Drive, Error, ErrorKind, OpenOptions, PageCache, Result,
    raw::{Input, Output, Stream},
};

use crate::{
    boundary::{address, check_flags, current_gpu, give, guarded, required, sized, usage},
    queues::parse_path,
    sys::{self, nvm_drive_options, nvm_open_options, nvm_result},
};

pub fn parse(given: nvm_drive_options) -> Result<OpenOptions> {
    let (nvm_open_options { flags, nsid, timeout_ms }, mut options) =
        (given.open, OpenOptions::new());
    check_flags(flags, sys::NVM_OPEN_WRITE, "nvm_open_flag")?;
    options.write(flags & sys::NVM_OPEN_WRITE != 0);
    if nsid != 0 {
        options.namespace(nsid);
    }
    if timeout_ms != 0 {
        options.timeout(Duration::from_millis(timeout_ms));
    }
    options.page_cache(match given.page_cache {
        sys::NVM_PAGE_CACHE_AUTO => PageCache::Auto,
        sys::NVM_PAGE_CACHE_FILL => PageCache::Fill,
        sys::NVM_PAGE_CACHE_BYPASS => PageCache::Bypass,
        other => return Err(usage(format!("{other} is no nvm_page_cache"))),
    });
    if let Some(path) = parse_path(given.path)? {
        options.path(path);
    }
    if given.threads != 0 {
        options.threads(given.threads as usize);
    }
    if given.pin_bytes != 0 {
        options.pin(given.pin_bytes);
    }
    if given.in_flight != 0 {
        options.in_flight(given.in_flight.try_into().unwrap_or(u32::MAX));
    }
    Ok(options)
}

/// # Safety
/// `name` must be null or a string.
pub unsafe fn text<'a>(what: &str, name: Option<NonNull<c_char>>) -> Result<&'a OsStr> {
    // SAFETY: the caller's promise.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(required(what, name)?.as_ptr()) }.to_bytes()))
}

type Names = Option<NonNull<Option<NonNull<c_char>>>>;

/// # Safety
/// `names` must be null or `count` pointers, of which each that is not null is a string.
unsafe fn open_all(names: Names, count: u32, options: &OpenOptions) -> Result<Drive> {
    let (names, most) = (required("names", names)?, OpenOptions::MOST_MEMBERS);
    // First, so that a wild count reads nothing.
    if count as usize > most {
        return Err(usage(format!("a stripe has 2 to {most} members, not {count}")));
    }
    // SAFETY: the caller's promise.
    let name = |index| unsafe { text("name", names.add(index).read()) };
    options.open_stripe(&(0..count as usize).map(name).collect::<Result<Vec<_>>>()?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_open_with(
    names: Names,
    count: u32,
    options: Option<NonNull<nvm_drive_options>>,
    handle: Option<&mut MaybeUninit<*mut Drive>>,
) -> nvm_result {
    // SAFETY: the caller passes that many names, and an `nvm_drive_options`.
    let open = || unsafe {
        let given = options.map(|options| sized(options)).transpose()?;
        open_all(names, count, &parse(given.unwrap_or_default())?)
    };
    guarded(|| give(required("handle", handle)?, open))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_concat(
    paths: Names,
    count: u32,
    options: Option<NonNull<nvm_drive_options>>,
    starts: Option<NonNull<u64>>,
    handle: Option<&mut MaybeUninit<*mut Drive>>,
) -> nvm_result {
    // SAFETY: the caller passes that many paths and an `nvm_drive_options`, and room for as many starts.
    let open = || unsafe {
        let (paths, given) = (required("paths", paths)?, options.map(|it| sized(it)).transpose()?);
        let path = |index| text("path", paths.add(index).read());
        let paths = (0..count as usize).map(path).collect::<Result<Vec<_>>>()?;
        let drive = parse(given.unwrap_or_default())?.concat(&paths)?;
        if let Some(starts) = starts {
            starts.as_ptr().copy_from_nonoverlapping(drive.starts().as_ptr(), paths.len());
        }
        Ok(drive)
    };
    guarded(|| give(required("handle", handle)?, open))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_create(
    path: Option<NonNull<c_char>>,
    bytes: u64,
    options: Option<NonNull<nvm_drive_options>>,
    handle: Option<&mut MaybeUninit<*mut Drive>>,
) -> nvm_result {
    // SAFETY: the caller passes a string, and an `nvm_drive_options`.
    let create = || unsafe {
        let given = options.map(|options| sized(options)).transpose()?;
        parse(given.unwrap_or_default())?.create(text("path", path)?, bytes)
    };
    guarded(|| give(required("handle", handle)?, create))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_resize(handle: Option<&Drive>, bytes: u64) -> nvm_result {
    guarded(|| required("handle", handle)?.resize(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_close(handle: Option<Box<Drive>>) -> nvm_result {
    guarded(|| handle.map_or(Ok(()), |handle| handle.close()))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_size(handle: Option<&Drive>) -> u64 {
    handle.map_or(0, Drive::size)
}

#[unsafe(no_mangle)]
extern "C" fn nvm_block_size(handle: Option<&Drive>) -> u64 {
    handle.map_or(0, Drive::block_size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_read(
    handle: Option<&Drive>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    offset: u64,
) -> nvm_result {
    guarded(|| {
        let out = Output::host(address("data", data, bytes == 0)?);
        // SAFETY: the caller passes that many writable bytes, which need not be initialised.
        unsafe { required("handle", handle)?.read_raw(out, bytes, offset) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_read_device(
    handle: Option<&Drive>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    offset: u64,
    stream: *mut c_void,
) -> nvm_result {
    guarded(|| {
        let (drive, data) = (required("handle", handle)?, address("data", data, bytes == 0)?);
        // A forked child must not get as far as CUDA.
        drive.ensure_open()?;
        // SAFETY: the caller passes a stream, and that many bytes of its context's memory.
        unsafe {
            drive.read_raw(
                Output::device(current_gpu()?, Stream(stream as usize), data),
                bytes,
                offset,
            )
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_write(
    handle: Option<&Drive>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    offset: u64,
) -> nvm_result {
    guarded(|| {
        let (drive, data) = (required("handle", handle)?, address("data", data, bytes == 0)?);
        // First, so that a wild length never becomes a slice.
        if bytes > drive.size() {
            let message =
                format!("{bytes} bytes reach past the end of a drive of {}", drive.size());
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        // SAFETY: the caller passes that many bytes.
        drive.write_at(unsafe { slice::from_raw_parts(data as _, bytes as usize) }, offset)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_write_device(
    handle: Option<&Drive>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    offset: u64,
    stream: *mut c_void,
) -> nvm_result {
    guarded(|| {
        let (drive, data) = (required("handle", handle)?, address("data", data, bytes == 0)?);
        // A forked child must not get as far as CUDA.
        drive.ensure_open()?;
        let data = Input::device(current_gpu()?, Stream(stream as usize), data);
        // SAFETY: the caller passes a stream, and that many bytes of its context's memory.
        unsafe { drive.write_raw(data, bytes, offset) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_flush(handle: Option<&Drive>) -> nvm_result {
    guarded(|| required("handle", handle)?.flush())
}
