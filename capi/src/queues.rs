//! Queues and buffers for a caller's kernels.

use std::{collections::BTreeMap, ffi::c_void, mem::MaybeUninit};

use nvm_gpu::{Array, Buffer, Drive, Path, QueueOptions, Result, raw::Stream};
use parking_lot::Mutex;
use zerocopy::FromBytes;

use crate::{
    boundary::{current_gpu, give, guarded, required, usage},
    sys::{self, nvm_buffer, nvm_drive, nvm_path, nvm_queue_options, nvm_result},
};

/// C names a buffer or an array by a copy of its descriptor. These maps find the object by the
/// fields that no other, earlier or later, has.
pub struct Queues {
    pub queues: nvm_gpu::Queues<()>,
    buffers: Mutex<BTreeMap<(u32, u64, u64), Buffer<()>>>,
    pub arrays: Mutex<BTreeMap<(u32, u32), Array>>,
}

impl Queues {
    /// A forked child is refused here, before it can wait for a lock that its parent held.
    pub fn get(queues: Option<&Self>) -> Result<&Self> {
        let own = required("queues", queues)?;
        own.queues.in_launch().map(|_| own)
    }
}

/// The C structure of a kernel's argument.
pub fn descriptor<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_bytes(bytes).expect("both come from one header")
}

pub fn path_of(path: Path) -> nvm_path {
    match path {
        Path::Direct => sys::NVM_PATH_DIRECT,
        Path::Staged => sys::NVM_PATH_STAGED,
    }
}

pub fn parse_path(path: nvm_path) -> Result<Option<Path>> {
    match path {
        sys::NVM_PATH_AUTO => Ok(None),
        sys::NVM_PATH_DIRECT => Ok(Some(Path::Direct)),
        sys::NVM_PATH_STAGED => Ok(Some(Path::Staged)),
        _ => Err(usage(format!("{path} is no nvm_path"))),
    }
}

fn parse(
    nvm_queue_options { path, requests, request_bytes }: nvm_queue_options,
) -> Result<QueueOptions> {
    let mut options = QueueOptions::new();
    if let Some(path) = parse_path(path)? {
        options.path(path);
    }
    if requests != 0 {
        options.requests(requests);
    }
    if request_bytes != 0 {
        options.request_size(request_bytes);
    }
    Ok(options)
}

#[unsafe(no_mangle)]
extern "C" fn nvm_queues_create(
    handle: Option<&Drive>,
    options: Option<&nvm_queue_options>,
    queues: Option<&mut MaybeUninit<*mut Queues>>,
) -> nvm_result {
    guarded(|| {
        give(required("queues", queues)?, || {
            let (drive, options) =
                (required("handle", handle)?, parse(options.copied().unwrap_or_default())?);
            // A forked child must not get as far as CUDA.
            drive.ensure_open()?;
            let queues = options.create_raw(drive, &current_gpu()?)?;
            Ok(Queues { queues, buffers: Mutex::default(), arrays: Mutex::default() })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_queues_destroy(queues: Option<Box<Queues>>) -> nvm_result {
    guarded(|| queues.map_or(Ok(()), |own| own.queues.close()))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_queues_path(
    queues: Option<&Queues>,
    path: Option<&mut MaybeUninit<nvm_path>>,
) -> nvm_result {
    guarded(|| {
        required("path", path)?.write(path_of(Queues::get(queues)?.queues.path()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_buffer_alloc(
    queues: Option<&Queues>,
    bytes: u64,
    buffer: Option<&mut MaybeUninit<nvm_buffer>>,
) -> nvm_result {
    guarded(|| {
        let (place, own) =
            (required("buffer", buffer)?.write(nvm_buffer::default()), Queues::get(queues)?);
        let buffer = own.queues.buffer(bytes as usize)?;
        *place = descriptor(buffer.arg().as_bytes());
        own.buffers.lock().insert((place.owner, place.data, place.pages), buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_buffer_free(
    queues: Option<&Queues>,
    buffer: Option<&mut nvm_buffer>,
) -> nvm_result {
    guarded(|| {
        let (place, own) = (required("buffer", buffer)?, Queues::get(queues)?);
        if own.queues.in_launch()? {
            return Err(
                usage("cannot free a buffer that may be in flight").with_help("call nvm_end first")
            );
        }
        let nvm_buffer { owner, data, pages, .. } = *place;
        own.buffers.lock().remove(&(owner, data, pages)).ok_or_else(|| {
            usage(format!(
                "these queues have no such buffer at {data:#x}: it is freed, or another's"
            ))
        })?;
        *place = nvm_buffer::default();
        Ok(())
    })
}

/// # Safety
/// `stream` must be a stream that lives until `nvm_end`.
unsafe fn begin(
    queues: Option<&Queues>,
    stream: *mut c_void,
    drive: Option<&mut MaybeUninit<nvm_drive>>,
    waits: bool,
) -> nvm_result {
    guarded(|| {
        let (place, queues) = (required("drive", drive)?, &required("queues", queues)?.queues);
        if queues.in_launch()? {
            return Err(usage("nvm_begin again, without nvm_end")
                .with_help("kernels on two streams at once need two sets of queues"));
        }
        let begin = if waits { nvm_gpu::Queues::begin } else { nvm_gpu::Queues::begin_async };
        // SAFETY: the caller's promise.
        place.write(descriptor(unsafe { begin(queues, &[Stream(stream as usize)]) }?.as_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_begin(
    queues: Option<&Queues>,
    stream: *mut c_void,
    drive: Option<&mut MaybeUninit<nvm_drive>>,
) -> nvm_result {
    // SAFETY: the caller passes a stream, and keeps it until nvm_end.
    unsafe { begin(queues, stream, drive, true) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_begin_async(
    queues: Option<&Queues>,
    stream: *mut c_void,
    drive: Option<&mut MaybeUninit<nvm_drive>>,
) -> nvm_result {
    // SAFETY: the caller passes a stream, and keeps it until nvm_end.
    unsafe { begin(queues, stream, drive, false) }
}

#[unsafe(no_mangle)]
extern "C" fn nvm_queues_check(queues: Option<&Queues>) -> nvm_result {
    guarded(|| required("queues", queues)?.queues.check())
}

#[unsafe(no_mangle)]
extern "C" fn nvm_end(queues: Option<&Queues>) -> nvm_result {
    guarded(|| {
        let queues = &required("queues", queues)?.queues;
        if queues.in_launch()? { queues.end() } else { Err(usage("nvm_end without nvm_begin")) }
    })
}
