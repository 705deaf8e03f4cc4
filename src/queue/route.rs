//! The routes by which a drive's data can reach a GPU.

use super::{Ordering, Path, Placement, QueueConfig};
use crate::{Result, cuda::Device, error, transport::Doorbells, volume::Volume};

/// A resolved route: path, SQ placement, ordering and doorbell kind.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub path: Path,
    pub sq: Placement,
    pub ordering: Ordering,
    /// Whether a CPU thread relays the doorbells even if the GPU could ring them.
    pub relay: bool,
}

impl Route {
    pub fn is_staged(&self) -> bool {
        self.path == Path::Staged
    }

    /// Whether each member has a further queue pair, for ordering reads.
    pub fn has_ordering_queue(&self) -> bool {
        self.ordering == Ordering::Read
    }
}

/// The routes to try, best first.
pub fn routes(device: &dyn Device, volume: &Volume, config: &QueueConfig) -> Result<Vec<Route>> {
    let native = device.info().orders_peer_writes;
    let ordering =
        config.ordering.unwrap_or(if native { Ordering::Native } else { Ordering::Read });
    let sq = config.sq.unwrap_or(Placement::Gpu);
    let direct = Route { path: Path::Direct, sq, ordering, relay: config.relay };
    let staged =
        Route { path: Path::Staged, sq: Placement::Host, ordering: Ordering::Native, ..direct };

    // These exist on the direct path alone, so asking for one asks for that path.
    let direct_only = config.sq == Some(Placement::Gpu) || config.ordering == Some(Ordering::Read);
    if config.path == Some(Path::Staged) && direct_only {
        return Err(error!(Usage, "the staged path keeps its queues in host memory").with_help(
            "it has no use for a submission queue in the GPU, or for an ordering read",
        ));
    }
    if config.path != Some(Path::Staged) && ordering == Ordering::Read && sq == Placement::Host {
        return Err(error!(Usage, "the ordering read needs the submission queue in GPU memory")
            .with_help("it is the drive's fetch from there that pushes the data through"));
    }
    let mut routes = Vec::new();
    if config.path != Some(Path::Staged) {
        routes.push(direct);
    }
    if config.path != Some(Path::Direct) && !direct_only {
        routes.push(staged);
        let mut doorbells = volume.transports().map(|transport| transport.doorbells());
        let mmio = doorbells.any(|doorbells| matches!(doorbells, Doorbells::Mmio(_)));
        if mmio && !staged.relay {
            routes.push(Route { relay: true, ..staged });
        }
    }
    Ok(routes)
}
