//! The routes by which a drive's data can reach a GPU.

use std::fmt;

use super::{Ordering, Path, Placement, QueueConfig, peers::PeerSupport};
use crate::{
    Result,
    cuda::DeviceInfo,
    error,
    nvme::{transport::Doorbells, volume::Volume},
};

/// A resolved route: path, SQ placement, ordering and doorbell kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Where data and CQEs land.
    pub path: Path,
    /// Where SQEs and PRP lists are.
    pub sq: Placement,
    /// How a kernel knows that data has landed.
    pub ordering: Ordering,
    /// Whether a CPU thread relays the doorbells even if the GPU could ring them.
    pub relay: bool,
}

impl Route {
    /// Whether data passes through the bounce pool.
    pub fn is_staged(&self) -> bool {
        self.path == Path::Staged
    }

    /// Whether each member has a further queue pair, for ordering reads.
    pub fn has_ordering_queue(&self) -> bool {
        self.ordering == Ordering::Read
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sq = if self.is_staged() { String::new() } else { format!(", {} SQ", self.sq) };
        let ordering = if self.has_ordering_queue() { ", ordering read" } else { "" };
        write!(f, "{}{sq}{ordering}{}", self.path, if self.relay { ", relayed" } else { "" })
    }
}

/// The routes to try.
pub struct Candidates {
    /// Best first. There is always one.
    pub routes: Vec<Route>,
    /// Why the direct path is not among them, though it was allowed.
    pub ruled_out: Option<String>,
}

impl Candidates {
    /// Those that `config` allows. Of what it leaves open, only what the topology suits.
    pub fn new(
        gpu: &DeviceInfo,
        volume: &Volume,
        config: &QueueConfig,
        support: PeerSupport,
    ) -> Result<Self> {
        let usual = if gpu.orders_peer_writes { Ordering::Native } else { Ordering::Read };
        let ordering = config.ordering.unwrap_or(usual);
        // A write has the drive read GPU memory. With the SQ there, the first read proves that it can.
        let needs_peer_reads = ordering == Ordering::Read || volume.is_writable();
        let is_sq_in_gpu = needs_peer_reads || support == PeerSupport::Full;
        let sq = config.sq.unwrap_or(if is_sq_in_gpu { Placement::Gpu } else { Placement::Host });
        let direct = Route { path: Path::Direct, sq, ordering, relay: config.relay };
        let staged =
            Route { path: Path::Staged, sq: Placement::Host, ordering: Ordering::Native, ..direct };

        let asked = config.named_path();
        if asked == Some(Path::Staged) && config.implies_direct() {
            return Err(error!(Usage, "the staged path keeps its queues in host memory")
                .with_help(
                    "it has no use for a submission queue in the GPU, or for an ordering read",
                ));
        }
        if asked != Some(Path::Staged) && ordering == Ordering::Read && sq == Placement::Host {
            return Err(error!(
                Usage,
                "the ordering read needs the submission queue in GPU memory"
            )
            .with_help("it is the drive's fetch from there that pushes the data through"));
        }
        let needs_rdma = volume.writes_gpu_memory();
        let ruled_out = match (gpu.check_peer_dma(), support) {
            _ if asked.is_some() => None,
            (Err(error), _) if needs_rdma => Some(error.message().to_owned()),
            (_, PeerSupport::Unreliable(why)) => Some(why),
            (_, PeerSupport::WritesOnly(why)) if needs_peer_reads => Some(why),
            _ => None,
        };
        let is_wanted = |route: &Route| {
            asked.is_none_or(|path| path == route.path)
                && (route.is_staged() || ruled_out.is_none())
        };
        let is_mmio = |doorbells| matches!(doorbells, Doorbells::Mmio(_));
        let may_fail_to_ring =
            !config.relay && volume.transports().any(|transport| is_mmio(transport.doorbells()));
        let and_relayed =
            |route| [Some(route), may_fail_to_ring.then_some(Route { relay: true, ..route })];
        let routes = [direct, staged].into_iter().filter(is_wanted).flat_map(and_relayed);
        Ok(Self { routes: routes.flatten().collect(), ruled_out })
    }
}
