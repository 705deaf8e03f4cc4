//! Host memory that is registered with CUDA. A range can be registered only once in a process, so
//! its users share the registration.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
    ptr,
    sync::Arc,
};

use cudarc::driver::sys as cu;
use parking_lot::Mutex;

use super::{Shared, context::Context};
use crate::{
    Error, Result, error,
    nvme::dma::{Capacity, Guard, HostMemory, Length},
    system::page_bytes,
};

/// By address: the context that registered each range, and its number of users. Registering and
/// unregistering both happen under this lock, so neither can overtake the other.
static REGISTERED: Mutex<BTreeMap<u64, (Arc<Context>, usize)>> = Mutex::new(BTreeMap::new());

struct Registration {
    start: u64,
    _memory: Arc<HostMemory>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (mut registered, start) = (REGISTERED.lock(), self.start);
        let Some((context, users)) = registered.get_mut(&start) else { return };
        *users -= 1;
        if *users == 0 {
            // SAFETY: it was registered at this address, and is still mapped.
            let _ = context
                .call("cuMemHostUnregister", || unsafe { cu::cuMemHostUnregister(start as _) });
            registered.remove(&start);
        }
    }
}

pub fn register(context: &Arc<Context>, memory: &Arc<HostMemory>, flags: u32) -> Result<Shared> {
    let (mut start, mut end) = (memory.address(), memory.address() + memory.bytes());
    if flags & cu::CU_MEMHOSTREGISTER_IOMEMORY != 0 {
        // CUDA takes a device's registers in whole pages, and doorbells do not start a large one.
        start -= start % page_bytes();
        end = end.next_multiple_of(page_bytes());
    }
    match REGISTERED.lock().entry(start) {
        Entry::Occupied(mut entry) => entry.get_mut().1 += 1,
        Entry::Vacant(entry) => {
            let flags = flags | cu::CU_MEMHOSTREGISTER_DEVICEMAP | cu::CU_MEMHOSTREGISTER_PORTABLE;
            // SAFETY: the range's pages are mapped, and each registration keeps them so.
            context.call("cuMemHostRegister", || unsafe {
                cu::cuMemHostRegister_v2(start as _, (end - start) as usize, flags)
            })?;
            entry.insert((context.clone(), 1));
        }
    }
    let (guard, mut address) = (Box::new(Registration { start, _memory: memory.clone() }), 0);
    // SAFETY: it stores one address.
    context.call("cuMemHostGetDevicePointer", || unsafe {
        cu::cuMemHostGetDevicePointer_v2(&mut address, start as _, 0)
    })?;
    Ok(Shared { address: address + (memory.address() - start), guard })
}

/// Whether CUDA registers host memory at all. No attribute is known to say so under confidential computing,
/// so this tries one page.
pub fn can_register(context: &Context) -> bool {
    let Ok(page) = Length(1).padded(page_bytes()).and_then(HostMemory::anonymous) else {
        return true;
    };
    let (start, mut result) = (page.pointer(0, 0).cast(), cu::CUresult::CUDA_SUCCESS);
    // SAFETY: the page is mapped, and stays so if it is registered.
    let _ = context.call("cuMemHostRegister", || unsafe {
        result = cu::cuMemHostRegister_v2(
            start,
            page.bytes() as usize,
            cu::CU_MEMHOSTREGISTER_DEVICEMAP,
        );
        result
    });
    if result == cu::CUresult::CUDA_SUCCESS {
        // Unregistering would wait for the program's running kernels, so the page stays.
        std::mem::forget(page);
    }
    !matches!(
        result,
        cu::CUresult::CUDA_ERROR_NOT_SUPPORTED | cu::CUresult::CUDA_ERROR_NOT_PERMITTED
    )
}

struct HostAllocation(Arc<Context>, u64);

impl Drop for HostAllocation {
    fn drop(&mut self) {
        // SAFETY: it came from cuMemHostAlloc, and this is its one release.
        let _ = self.0.call("cuMemFreeHost", || unsafe { cu::cuMemFreeHost(self.1 as _) });
    }
}

/// Zeroed host memory from CUDA itself, and the device's address of it.
pub fn allocate_host(context: &Arc<Context>, capacity: Capacity) -> Result<(HostMemory, u64)> {
    let (bytes, mut start, mut address) = (capacity.bytes(), ptr::null_mut(), 0);
    let flags = cu::CU_MEMHOSTALLOC_DEVICEMAP | cu::CU_MEMHOSTALLOC_PORTABLE;
    // SAFETY: it stores one pointer.
    let allocate = || unsafe { cu::cuMemHostAlloc(&mut start, bytes as usize, flags) };
    let allocated = context.call("cuMemHostAlloc", allocate);
    allocated
        .map_err(|error| error.context(format!("cannot allocate {capacity} of pinned memory")))?;
    let owner = Box::new(HostAllocation(context.clone(), start as u64));
    // SAFETY: CUDA keeps that many aligned bytes mapped until the owner frees them.
    let memory = unsafe { HostMemory::from_foreign(start as u64, bytes, owner) };
    memory.fill(0, bytes, 0);
    // SAFETY: it stores one address.
    let ask = || unsafe { cu::cuMemHostGetDevicePointer_v2(&mut address, start, 0) };
    context.call("cuMemHostGetDevicePointer", ask).map(|()| (memory, address))
}

/// For a drive's doorbells that CUDA would not register, in a process that `is_privileged` or not.
pub fn explain_refused_registers(cause: &Error, is_privileged: bool) -> Error {
    let help = if is_privileged {
        "privilege is not the cause: this GPU or driver may not map another device's BAR; see dmesg"
    } else {
        "run with CAP_SYS_ADMIN, or load nvidia.ko with \
         NVreg_RegistryDwords=\"PeerMappingOverride=1;\""
    };
    error!(Unsupported, "the GPU may not write the drive's doorbells: {}", cause.message())
        .with_help(help)
}

/// A part of a file's mapping. It has one user, and so needs no place in `REGISTERED`, whose lock it
/// would hold while it waits for kernels.
struct PinnedRange {
    context: Arc<Context>,
    start: u64,
    _memory: Arc<HostMemory>,
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        // SAFETY: it was registered at this address, and is still mapped.
        let release = || unsafe { cu::cuMemHostUnregister(self.start as _) };
        let _ = self.context.call("cuMemHostUnregister", release);
    }
}

pub fn pin_in_place(
    context: &Arc<Context>,
    memory: &Arc<HostMemory>,
    range: Range<u64>,
) -> Result<Guard> {
    let (bytes, mut address) = (range.end - range.start, 0);
    let start = memory.pointer(range.start, bytes).cast();
    let flags = cu::CU_MEMHOSTREGISTER_DEVICEMAP
        | cu::CU_MEMHOSTREGISTER_PORTABLE
        | cu::CU_MEMHOSTREGISTER_READ_ONLY;
    // SAFETY: the range is mapped, and the guard keeps it so.
    context.call("cuMemHostRegister", || unsafe {
        cu::cuMemHostRegister_v2(start, bytes as usize, flags)
    })?;
    let guard =
        PinnedRange { context: context.clone(), start: start as u64, _memory: memory.clone() };
    // SAFETY: it stores one address.
    let ask = || unsafe { cu::cuMemHostGetDevicePointer_v2(&mut address, start, 0) };
    context.call("cuMemHostGetDevicePointer", ask)?;
    if address != guard.start {
        return Err(error!(
            Unsupported,
            "the GPU has other addresses for registered memory than the host"
        ));
    }
    Ok(Box::new(guard))
}
