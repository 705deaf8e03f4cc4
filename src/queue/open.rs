//! Choosing a route, and proving it with a read: a mapping that succeeds shows nothing.

use std::{sync::Arc, time::Duration};

use super::{GpuQueues, QueueConfig, route, sys};
use crate::{
    ErrorKind, Result,
    cuda::{Device, Grid, Kernel, Program},
    dma::{Length, Poison},
    error,
    log::log,
    volume::Volume,
};

/// The kernel that reads one block of each member.
pub const PROBE: Program = crate::program!(nvm_probe, "", "probe.cu", ["probe.h"]);

/// A route that does not work should not cost a long timeout.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

impl GpuQueues {
    /// Makes queues on the best route that `config` allows and that works.
    pub fn open(device: &Arc<dyn Device>, volume: &Volume, config: &QueueConfig) -> Result<Self> {
        let mut routes = route::routes(&**device, volume, config)?.into_iter().peekable();
        let (probe, info) = (Kernel::load(&**device, &PROBE, &[])?, device.info());
        let (name, mut refusals) = (volume.name(), Vec::new());
        // A drive that would write GPU memory is left to do so only with GPUDirect, or when asked.
        if volume.transports().any(|transport| transport.writes_gpu_memory())
            && routes.len() > 1
            && !routes.peek().is_some_and(|route| route.is_staged())
            && let Err(error) = info.check_peer_dma()
        {
            routes.next();
            refusals.push(error.message().to_owned());
        }
        while let Some(route) = routes.next() {
            let created = Self::create(device, volume, config, route);
            let error = match created.and_then(|mut queues| queues.probe(&probe).map(|()| queues)) {
                Ok(mut queues) => {
                    queues.reason = match (config.path, refusals.is_empty()) {
                        (_, false) => refusals.join("; "),
                        (Some(_), true) => "as asked".into(),
                        (None, true) if volume.crosses_pcie() && info.pci_address.is_none() => {
                            "host memory plays the GPU's, so this is no peer DMA".into()
                        }
                        (None, true) => "the drive can write GPU memory".into(),
                    };
                    let (gpu, path, bells, why) =
                        (&info.name, route.path, queues.doorbell(), &queues.reason);
                    log!(INFO, "{name} to {gpu}: the {path} path, with {bells} doorbells ({why})");
                    queues.warnings.iter().for_each(|warning| log!(WARN, "{name}: {warning}"));
                    return Ok(queues);
                }
                Err(error) => error,
            };
            // Only hardware has routes that fail silently. Elsewhere a failure is the drive's own.
            let another_may_work = match error.kind() {
                ErrorKind::Unsupported => true,
                ErrorKind::Usage
                | ErrorKind::Invalid
                | ErrorKind::Command(_)
                | ErrorKind::Aborted => false,
                _ => volume.crosses_pcie(),
            };
            if routes.peek().is_none() || !another_may_work {
                return Err(match error.kind() {
                    ErrorKind::Unsupported => {
                        error.context(format!("cannot use the {} path", route.path))
                    }
                    _ => error,
                });
            }
            log!(DEBUG, "{name}: falling back from {route:?}: {}", error.message());
            refusals.push(error.message().to_owned());
        }
        unreachable!("there is always a route to try")
    }

    /// Reads each member's first block, and checks that its data arrives.
    fn probe(&mut self, kernel: &Kernel<sys::nvm_probe_params>) -> Result<()> {
        let (block, usual) = (self.volume.block_bytes(), self.descriptor);
        let buffer = self.buffer(Length(block * u64::from(usual.members)))?;
        let poison = |member: u32| {
            let poison = Poison::new(buffer.memory(), block * u64::from(member), block)?;
            // A member's first command gets the first CID of its first queue.
            let slot = u64::from(member * usual.cids) << (usual.command_shift + usual.block_shift);
            self.memory
                .bounce()
                .map_or(Ok(()), |bounce| poison.copy_to(bounce, slot))
                .map(|()| poison)
        };
        let poisons = (0..usual.members).map(poison).collect::<Result<Vec<_>>>()?;
        if self.volume.crosses_pcie() {
            self.descriptor.timeout_ns = usual.timeout_ns.min(PROBE_TIMEOUT.as_nanos() as u64);
        }
        self.descriptor.flags &= !sys::NVM_FLAG_POISON;
        let params = sys::nvm_probe_params { drive: self.descriptor, buffer: buffer.descriptor() };
        // SAFETY: this is the kernel's structure, and it names only these queues and `buffer`.
        let ran = unsafe { self.run(kernel, Grid::covering(usual.members), &params) };
        self.descriptor = usual;
        ran.map_err(|error| error.context("the first read"))?;
        for (poison, member) in poisons.iter().zip(self.volume.members()) {
            if poison.replaced(buffer.memory())?.is_none() {
                let name = member.namespace.name();
                return Err(error!(
                    Controller,
                    "the first read of {name} succeeded, but its data did not arrive"
                )
                .with_help("look for IOMMU faults in dmesg"));
            }
        }
        Ok(())
    }
}
