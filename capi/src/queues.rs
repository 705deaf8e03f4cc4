//! Lending a drive to a caller's kernels.

use std::{collections::BTreeMap, ffi::c_void, mem::MaybeUninit};

use nvm_gpu::{
    Result,
    dma::Length,
    error,
    gpu::{
        Buffer, Path, StreamHandle,
        cuda::CudaDevice,
        sys::{nvm_buffer, nvm_drive},
    },
    storage::{Handle, Load, ProcessBound, array::Lender, stand_in},
};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    boundary::{give, guarded, required},
    sys::{self, nvm_path, nvm_queue_options, nvm_result},
};

pub struct State {
    pub launcher: Lender,
    /// By their addresses.
    buffers: BTreeMap<u64, Buffer>,
    /// That of the launch that has begun.
    stream: Option<StreamHandle>,
}

impl State {
    fn end(&mut self) -> Result<()> {
        let stream =
            self.stream.take().ok_or_else(|| error!(Usage, "nvm_end without nvm_begin"))?;
        // SAFETY: the caller of nvm_begin keeps its stream until now.
        unsafe { self.launcher.end(stream, &mut || false) }
    }
}

pub struct Queues(ProcessBound<Mutex<State>>);

pub fn lock(queues: Option<&Queues>) -> Result<MutexGuard<'_, State>> {
    Ok(required("queues", queues)?.0.get()?.lock())
}

fn parse(options: nvm_queue_options) -> Result<Load> {
    let (nvm_queue_options { path, requests, request_bytes }, usual) = (options, Load::default());
    let path = match path {
        sys::NVM_PATH_AUTO => None,
        sys::NVM_PATH_DIRECT => Some(Path::Direct),
        sys::NVM_PATH_STAGED => Some(Path::Staged),
        _ => return Err(error!(Usage, "{path} is no nvm_path")),
    };
    Ok(Load {
        path,
        requests: if requests == 0 { usual.requests } else { requests.into() },
        request_bytes: if request_bytes == 0 { usual.request_bytes } else { request_bytes },
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_queues_create(
    handle: Option<&Handle>,
    options: Option<&nvm_queue_options>,
    queues: Option<&mut MaybeUninit<*mut Queues>>,
) -> nvm_result {
    guarded(|| {
        give(required("queues", queues)?, || {
            let handle = required("handle", handle)?;
            let load = parse(options.copied().unwrap_or_default())?;
            // A forked child must not get as far as CUDA.
            handle.drive()?;
            // SAFETY: the caller's context outlives the queues, which hold all that is made in it.
            let device = stand_in().map_or_else(|| unsafe { CudaDevice::current() }, Ok)?;
            let launcher = handle.launcher(&device, &load)?;
            let state = State { launcher, buffers: BTreeMap::new(), stream: None };
            Ok(Queues(ProcessBound::new(Mutex::new(state))))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_queues_destroy(queues: Option<Box<Queues>>) -> nvm_result {
    guarded(|| {
        let Some(mut queues) = queues else { return Ok(()) };
        let state = queues.0.get_mut()?.get_mut();
        let ended = if state.stream.is_some() { state.end() } else { Ok(()) };
        // Lost writes matter more than a failed launch.
        state.launcher.close_all().and(ended)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_queues_path(
    queues: Option<&Queues>,
    path: Option<&mut MaybeUninit<nvm_path>>,
) -> nvm_result {
    guarded(|| {
        let direct = lock(queues)?.launcher.queues().path() == Path::Direct;
        required("path", path)?.write(if direct {
            sys::NVM_PATH_DIRECT
        } else {
            sys::NVM_PATH_STAGED
        });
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
        let descriptor = required("buffer", buffer)?.write(nvm_buffer::default());
        let mut state = lock(queues)?;
        let buffer = state.launcher.queues().buffer(Length(bytes))?;
        *descriptor = buffer.descriptor();
        state.buffers.insert(descriptor.data, buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_buffer_free(
    queues: Option<&Queues>,
    buffer: Option<&mut nvm_buffer>,
) -> nvm_result {
    guarded(|| {
        let (descriptor, mut state) = (required("buffer", buffer)?, lock(queues)?);
        if state.stream.is_some() {
            return Err(error!(Usage, "cannot free a buffer that may be in flight")
                .with_help("call nvm_end first"));
        }
        let address = descriptor.data;
        state.buffers.remove(&address).ok_or_else(|| {
            error!(Usage, "these queues have no buffer at {address:#x}: it is freed, or another's")
        })?;
        *descriptor = nvm_buffer::default();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_begin(
    queues: Option<&Queues>,
    stream: *mut c_void,
    drive: Option<&mut MaybeUninit<nvm_drive>>,
) -> nvm_result {
    guarded(|| {
        let (drive, mut state) = (required("drive", drive)?, lock(queues)?);
        if state.stream.is_some() {
            return Err(error!(Usage, "nvm_begin again, without nvm_end")
                .with_help("kernels on two streams at once need two sets of queues"));
        }
        let stream = StreamHandle(stream as usize);
        // SAFETY: the caller passes a stream.
        drive.write(unsafe { state.launcher.begin(stream) }?);
        state.stream = Some(stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvm_end(queues: Option<&Queues>) -> nvm_result {
    guarded(|| lock(queues)?.end())
}
