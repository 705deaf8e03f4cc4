//! What every user of an open drive shares: its volume, its caches' locks and its page-cache tier.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{Info, pins::PageTier, range_lock::RangeLocks};
use crate::{
    Result,
    cuda::Device,
    nvme::volume::Volume,
    queue::{GpuQueues, Path, QueueConfig},
};

pub struct Source {
    pub volume: Volume,
    pub locks: Arc<RangeLocks>,
    pub tier: Option<Arc<PageTier>>,
    /// Why a volume of files has no tier.
    no_tier: Option<String>,
    /// That of the queues that were made last, or of the tier if a GPU has used only that.
    latest: Mutex<Info>,
    pub timeout: Duration,
    /// The path that was asked for by name.
    pub path: Option<Path>,
    /// The most commands that a set of queues has in flight on each member.
    in_flight: Option<u32>,
}

impl Source {
    pub fn new(
        volume: Volume,
        timeout: Duration,
        path: Option<Path>,
        pin: Option<u64>,
        in_flight: Option<u32>,
    ) -> Self {
        // The tier stands in front of the staged path, and a path that is named never degrades.
        let is_direct = path == Some(Path::Direct) || matches!(volume.on_drive(), Some(Ok(_)));
        let tier = if is_direct { Ok(None) } else { PageTier::open(&volume, pin) };
        let (no_tier, tier) =
            (tier.as_ref().err().map(|it| it.message().into()), tier.ok().flatten());
        Self {
            locks: RangeLocks::new(&volume, tier.clone()),
            no_tier,
            tier,
            latest: Mutex::new(Info::unused(&volume)),
            volume,
            timeout,
            path,
            in_flight,
        }
    }

    /// Makes queues on a route that also has room for the buffers that `equip` adds.
    pub fn open_queues<T>(
        &self,
        device: &Arc<dyn Device>,
        config: QueueConfig,
        equip: impl Fn(GpuQueues) -> Result<T>,
    ) -> Result<T> {
        let (timeout, path, in_flight) = (self.timeout, config.path.or(self.path), self.in_flight);
        let config = QueueConfig { timeout, path, in_flight, leave_room: true, ..config };
        GpuQueues::open_with(device, &self.volume, &config, |queues| {
            let info = Info::of(&queues);
            equip(queues).inspect(|_| *self.latest.lock() = info)
        })
    }

    /// Records that a GPU has begun to use it, in place until it makes queues.
    pub fn note_in_place(&self) {
        let mut latest = self.latest.lock();
        if latest.path.is_none() && self.tier.is_some() {
            *latest = Info::in_place(&self.volume);
        }
    }

    /// `own`, or else the latest, with what now keeps reads from being served in place.
    pub fn info(&self, own: Option<Info>) -> Info {
        let mut info = own.unwrap_or_else(|| self.latest.lock().clone());
        let why = self.no_tier.clone().or_else(|| self.tier.as_ref()?.obstacle());
        info.warnings.extend(why.map(|why| format!("cached rows need CPU threads: {why}")));
        info
    }
}
