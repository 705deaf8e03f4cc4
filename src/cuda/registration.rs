//! Host memory that is registered with CUDA. A range can be registered only once in a process, so
//! its users share the registration.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use cudarc::driver::sys as cu;
use parking_lot::Mutex;

use super::{Shared, context::Context};
use crate::{Result, dma::HostMemory};

/// By address: the context that registered each range, and its number of users. Registering and
/// unregistering both happen under this lock, so neither can overtake the other.
static REGISTERED: Mutex<BTreeMap<u64, (Arc<Context>, usize)>> = Mutex::new(BTreeMap::new());

struct Registration(Arc<HostMemory>);

impl Drop for Registration {
    fn drop(&mut self) {
        let (mut registered, address) = (REGISTERED.lock(), self.0.address());
        let Some((context, users)) = registered.get_mut(&address) else { return };
        *users -= 1;
        if *users == 0 {
            // SAFETY: it was registered at this address, and is still mapped.
            let _ = context
                .call("cuMemHostUnregister", || unsafe { cu::cuMemHostUnregister(address as _) });
            registered.remove(&address);
        }
    }
}

pub fn register(context: &Arc<Context>, memory: &Arc<HostMemory>, flags: u32) -> Result<Shared> {
    let (start, bytes) = (memory.pointer(0, 0).cast(), memory.bytes() as usize);
    match REGISTERED.lock().entry(memory.address()) {
        Entry::Occupied(mut entry) => entry.get_mut().1 += 1,
        Entry::Vacant(entry) => {
            let flags = flags | cu::CU_MEMHOSTREGISTER_DEVICEMAP | cu::CU_MEMHOSTREGISTER_PORTABLE;
            // SAFETY: the range is mapped, and each registration keeps it so.
            context.call("cuMemHostRegister", || unsafe {
                cu::cuMemHostRegister_v2(start, bytes, flags)
            })?;
            entry.insert((context.clone(), 1));
        }
    }
    let (guard, mut address) = (Box::new(Registration(memory.clone())), 0);
    // SAFETY: it stores one address.
    context.call("cuMemHostGetDevicePointer", || unsafe {
        cu::cuMemHostGetDevicePointer_v2(&mut address, start, 0)
    })?;
    Ok(Shared { address, guard })
}
