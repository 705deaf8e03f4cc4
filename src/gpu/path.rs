//! Choosing a path, and proving it: a mapping that succeeds shows nothing about the route.

use std::{sync::Arc, time::Duration};

use super::{
    Device, GpuQueues, Grid, Kernel, Ordering, Path, Placement, Program, QueueOptions, Watch,
    queues::Route, sys,
};
use crate::{
    ErrorKind, Result,
    dma::Length,
    driver::Namespace,
    error,
    transport::{Doorbells, DriveKind},
};

/// The kernel that reads one block of each member.
pub const PROBE: Program = crate::program!(nvm_probe, "", "probe.cu", ["probe.h"]);

/// A route that does not work should not cost a long timeout.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// The routes to try, best first.
fn routes(
    device: &dyn Device,
    namespace: &Namespace,
    options: &QueueOptions,
) -> Result<Vec<Route>> {
    let native = device.info().orders_peer_writes;
    let ordering =
        options.ordering.unwrap_or(if native { Ordering::Native } else { Ordering::Read });
    let sq = options.sq.unwrap_or(Placement::Gpu);
    let direct = Route { path: Path::Direct, sq, ordering, relay: options.relay };
    let staged =
        Route { path: Path::Staged, sq: Placement::Host, ordering: Ordering::Native, ..direct };

    // These exist on the direct path alone, so asking for one asks for that path.
    let direct_only =
        options.sq == Some(Placement::Gpu) || options.ordering == Some(Ordering::Read);
    if options.path == Some(Path::Staged) && direct_only {
        return Err(error!(Usage, "the staged path keeps its queues in host memory").with_help(
            "it has no use for a submission queue in the GPU, or for an ordering read",
        ));
    }
    if options.path != Some(Path::Staged) && ordering == Ordering::Read && sq == Placement::Host {
        return Err(error!(Usage, "the ordering read needs the submission queue in GPU memory")
            .with_help("it is the drive's fetch from there that pushes the data through"));
    }
    let mut routes = Vec::new();
    if options.path != Some(Path::Staged) {
        routes.push(direct);
    }
    if options.path != Some(Path::Direct) && !direct_only {
        routes.push(staged);
        let mut doorbells = namespace.controllers().map(|one| one.transport().doorbells());
        let mmio = doorbells.any(|doorbells| matches!(doorbells, Doorbells::Mmio(_)));
        if mmio && !staged.relay {
            routes.push(Route { relay: true, ..staged });
        }
    }
    Ok(routes)
}

impl GpuQueues {
    /// Makes queues on the best path that `options` allow and that works.
    pub fn open(
        device: &Arc<dyn Device>,
        namespace: &Namespace,
        options: &QueueOptions,
    ) -> Result<Self> {
        let mut routes = routes(&**device, namespace, options)?.into_iter().peekable();
        let probe = Kernel::load(&**device, &PROBE, &[])?;
        let kind = namespace.controller().transport().kind();
        let is_pcie = kind == DriveKind::Pcie;
        let mut refusals = Vec::new();
        // emu-gpu needs no GPUDirect, but unless it is told otherwise it does as a drive would.
        if kind == DriveKind::EmuGpu
            && routes.len() > 1
            && let Err(error) = device.info().check_peer_dma()
        {
            routes.next();
            refusals.push(error.message().to_owned());
        }
        while let Some(route) = routes.next() {
            let error = match Self::attempt(device, namespace, options, route, &probe) {
                Ok(mut queues) => {
                    queues.reason = match (options.path, refusals.is_empty()) {
                        (_, false) => refusals.join("; "),
                        (Some(_), true) => "as asked".into(),
                        (None, true) if is_pcie && device.info().pci_address.is_none() => {
                            "host memory plays the GPU's, so this is no peer DMA".into()
                        }
                        (None, true) => "the drive can write GPU memory".into(),
                    };
                    return Ok(queues);
                }
                Err(error) => error,
            };
            // Only hardware has routes that fail silently. Elsewhere a failure is the drive's own.
            let another_may_work = match error.kind() {
                ErrorKind::Unsupported => true,
                ErrorKind::Usage | ErrorKind::Invalid | ErrorKind::Command(_) => false,
                _ => is_pcie,
            };
            if routes.peek().is_none() || !another_may_work {
                let named = error.kind() == ErrorKind::Unsupported;
                return Err(if named {
                    error.context(format!("cannot use the {} path", route.path))
                } else {
                    error
                });
            }
            refusals.push(error.message().to_owned());
        }
        unreachable!("there is always a route to try")
    }

    fn attempt(
        device: &Arc<dyn Device>,
        namespace: &Namespace,
        options: &QueueOptions,
        route: Route,
        probe: &Kernel<sys::nvm_probe_params>,
    ) -> Result<Self> {
        let kind = namespace.controller().transport().kind();
        let mut queues = Self::create(device, namespace, options, route)?;
        let mut unproven: Vec<usize> = (0..namespace.members().len()).collect();
        // A block could hold one poison by chance, but not two.
        for poison in [0xa5, 0x5a] {
            let arrived = queues.probe(probe, poison, kind);
            let arrived = arrived.map_err(|error| error.context("the first read"))?;
            unproven.retain(|&member| !arrived[member]);
            if unproven.is_empty() {
                return Ok(queues);
            }
        }
        let name = namespace.members()[unproven[0]].name();
        Err(error!(Controller, "the first read of {name} succeeded, but its data did not arrive")
            .with_help("look for IOMMU faults in dmesg"))
    }

    /// Reads each member's block 0 over `poison`. Returns, for each, whether anything else arrived.
    fn probe(
        &mut self,
        kernel: &Kernel<sys::nvm_probe_params>,
        poison: u8,
        kind: DriveKind,
    ) -> Result<Vec<bool>> {
        let block = self.namespace.block_bytes();
        let bytes = block * self.members.len() as u64;
        let buffer = self.buffer(Length(bytes))?;
        buffer.memory().fill(0, bytes, poison)?;
        self.poison_first_ids(poison)?;
        let timeout_ns = self.descriptor.timeout_ns;
        if kind == DriveKind::Pcie {
            self.descriptor.timeout_ns = timeout_ns.min(PROBE_TIMEOUT.as_nanos() as u64);
        }
        let mut drive = self.descriptor;
        drive.flags &= !sys::NVM_FLAG_POISON;
        let params = sys::nvm_probe_params { drive, buffer: buffer.descriptor() };
        // SAFETY: this is the kernel's structure, and it names only these queues and `buffer`.
        let ran =
            unsafe { self.run(kernel, Grid::covering(drive.members), &params, Watch::default()) };
        self.descriptor.timeout_ns = timeout_ns;
        ran?;
        let found = buffer.memory().to_vec::<u8>(0, bytes as usize)?;
        Ok(found.chunks(block as usize).map(|own| own.iter().any(|&byte| byte != poison)).collect())
    }
}
