//! How a runner's batches ask their drive for what is neither cached nor pinned.

use std::sync::Arc;

use super::{
    Key, commands::Commands, lists::Lists, plan::Plan, scratch::LaunchList, sys, work::Work,
};
use crate::{Result, cuda::Device, engine::source::Source, file::ListFailures, nvme::volume::Rows};

pub enum Transport {
    Lists(Box<Lists>),
    Commands(Box<Commands>),
}

impl Transport {
    /// The transport of `key`. Lists leave their errors in `failures`.
    pub fn open(
        source: &Source,
        device: &Arc<dyn Device>,
        key: Key,
        failures: &Arc<ListFailures>,
    ) -> Result<Self> {
        if key.is_by_list() {
            Lists::open(source, device, key.writes, failures).map(|it| Self::Lists(it.into()))
        } else {
            Commands::open(source, device, key).map(|it| Self::Commands(it.into()))
        }
    }

    /// The GPU's address of the map of pinned zones, or 0.
    pub fn zones(&self) -> u64 {
        match self {
            Self::Lists(lists) => lists.zones.address,
            Self::Commands(commands) => commands.access.zones.address,
        }
    }

    /// How the ranges of a drive are cut, whose one row is `whole`.
    pub fn pieces_of_ranges(&self, whole: &Rows) -> sys::nvm_pieces {
        match self {
            Self::Lists(_) => Lists::pieces(whole, true),
            Self::Commands(commands) => commands.pieces(whole),
        }
    }

    /// Puts the kernels that move the pieces of `work` on a stream.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `work` names
    /// must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn launch(&self, work: &Work, plan: &Plan, list: &mut LaunchList) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Lists(lists) => lists.launch(work, plan, list),
                Self::Commands(commands) => commands.launch(work, plan, list),
            }
        }
    }
}
