//! Ownership of I/O queue pairs on a controller, whoever drives them.

use std::{ops::Range, sync::Arc};

use super::{
    Controller,
    pairs::{create_pair, delete_pairs, wait_for_media},
};
use crate::{Result, dma::BusAddr, error};

/// Queue pairs with consecutive ids. Dropping it ends their DMA.
pub struct QueueSet {
    controller: Arc<Controller>,
    ids: Range<u32>,
    /// The controller's epoch when they were created.
    epoch: Option<u64>,
}

impl QueueSet {
    /// Reserves `count` ids. The queues do not exist until [`QueueSet::create`].
    pub fn reserve(controller: &Arc<Controller>, count: u32) -> Result<Self> {
        let used = &mut controller.state.lock().used_ids;
        let mut first = 1u32;
        for id in used.iter().copied().map(u32::from) {
            if id - first >= count {
                break;
            }
            first = id + 1;
        }
        let (name, all) = (controller.name(), controller.queue_pairs());
        let ids = first..first.saturating_add(count);
        if ids.end > u32::from(all) + 1 {
            let taken =
                if used.is_empty() { String::new() } else { format!(", {} in use", used.len()) };
            return Err(error!(
                Invalid,
                "cannot make {count} queue pairs: {name} has {all}{taken}"
            ));
        }
        used.extend(ids.clone().map(|id| id as u16));
        Ok(Self { controller: controller.clone(), ids, epoch: None })
    }

    /// Reserves one id, which is not 0.
    pub fn reserve_id(controller: &Arc<Controller>, id: u16) -> Result<Self> {
        let (name, all) = (controller.name(), controller.queue_pairs());
        if id == 0 || id > all {
            return Err(error!(Invalid, "there is no queue {id}: {name} has {all} queue pairs")
                .with_help(format!("a queue's number is its id, from 1 to {all}")));
        }
        if !controller.state.lock().used_ids.insert(id) {
            return Err(error!(Invalid, "queue {id} of {name} is in use"));
        }
        Ok(Self { controller: controller.clone(), ids: id.into()..u32::from(id) + 1, epoch: None })
    }

    /// The controller that they are on.
    pub fn controller(&self) -> &Arc<Controller> {
        &self.controller
    }

    /// The first id.
    pub fn first(&self) -> u16 {
        self.ids.start as u16
    }

    /// Whether the queues exist: they were created, and the controller has not been reset since.
    pub fn is_live(&self) -> bool {
        self.epoch == Some(self.controller.state.lock().epoch)
    }

    /// Creates the queues. `rings` gives each index's submission ring and zeroed completion ring.
    ///
    /// # Safety
    /// The rings must have that many entries, and stay mapped until [`QueueSet::delete`].
    pub unsafe fn create(
        &mut self,
        sq_entries: u32,
        cq_entries: u32,
        rings: impl Fn(u32) -> (BusAddr, BusAddr),
    ) -> Result<()> {
        let controller = &self.controller;
        let state = &mut *controller.state.lock();
        wait_for_media(controller, state, self.first())?;
        let epoch = state.epoch;
        for (index, id) in (0..).zip(self.ids.clone()) {
            let created =
                create_pair(controller, state, id as u16, (sq_entries, cq_entries), rings(index));
            created.inspect_err(|_| delete_pairs(controller, state, self.ids.start..id, epoch))?;
        }
        self.epoch = Some(state.epoch);
        Ok(())
    }

    /// Deletes the queues if they exist, and keeps their ids.
    pub fn delete(&mut self) {
        if let Some(epoch) = self.epoch.take() {
            let state = &mut *self.controller.state.lock();
            delete_pairs(&self.controller, state, self.ids.clone(), epoch);
        }
    }
}

impl Drop for QueueSet {
    fn drop(&mut self) {
        self.delete();
        self.controller.state.lock().used_ids.retain(|&id| !self.ids.contains(&id.into()));
    }
}
