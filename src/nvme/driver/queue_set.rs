//! Ownership of I/O queue pairs on a controller, whoever drives them.

use std::{ops::Range, sync::Arc};

use super::{
    Controller,
    pairs::{create_pair, delete_pairs, wait_for_media},
};
use crate::{
    Result, error,
    nvme::{
        dma::BusAddr,
        transport::shared::{SetState, protocol::Request},
    },
};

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
        if let Some(server) = controller.transport().server() {
            let first = server.number(&Request::Reserve { count }, &[])? as u32;
            used.extend((first..first + count).map(|id| id as u16));
            let (controller, ids) = (controller.clone(), first..first + count);
            return Ok(Self { controller, ids, epoch: None });
        }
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

    /// Reserves one id, which is not 0. On a shared drive, the server chooses it.
    pub fn reserve_id(controller: &Arc<Controller>, id: u16) -> Result<Self> {
        if controller.is_shared() {
            return Self::reserve(controller, 1);
        }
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

    /// Its ids.
    pub fn ids(&self) -> Range<u32> {
        self.ids.clone()
    }

    /// What has become of the queues.
    pub fn state(&self) -> SetState {
        match (self.epoch, self.controller.transport().server()) {
            (None, _) => SetState::Absent,
            (_, Some(server)) => server.board.state(self.first()),
            (Some(epoch), None) if epoch == self.controller.resets() => SetState::Live,
            _ => SetState::Reset,
        }
    }

    /// Whether the queues exist: they were created, and nothing has removed them since.
    pub fn is_live(&self) -> bool {
        self.state() == SetState::Live
    }

    /// Makes a request of the server, if there is one.
    fn ask(&self, request: impl FnOnce(u16) -> Request) -> Option<Result<()>> {
        let answer = self.controller.transport().server()?.call(&request(self.first()), &[]);
        Some(answer.map(drop).inspect_err(|_| self.controller.outlast_server()))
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
        let all = || (0..self.ids.len() as u32).map(&rings).map(|(sq, cq)| (sq.0, cq.0)).collect();
        if let Some(created) =
            self.ask(|set| Request::Create { set, sq_entries, cq_entries, rings: all() })
        {
            return created.map(|()| self.epoch = Some(0));
        }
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

    /// Has the server, if there is one, delete the queues before Linux changes any of these LBAs.
    pub fn lease(&self, ranges: Vec<(u64, u64)>) -> Result<()> {
        self.ask(|set| Request::Lease { set, ranges }).unwrap_or(Ok(()))
    }

    /// Deletes the queues if they exist, and keeps their ids.
    pub fn delete(&mut self) {
        if let Some(epoch) = self.epoch.take()
            && self.ask(|set| Request::Delete { set }).is_none()
        {
            let state = &mut *self.controller.state.lock();
            delete_pairs(&self.controller, state, self.ids.clone(), epoch);
        }
    }

    /// Ends the DMA of queues whose commands may never complete. That resets a controller of our own;
    /// a server does so only if it cannot delete them.
    pub fn abandon(&mut self) {
        if self.controller.is_shared() {
            self.delete();
        } else if self.is_live() {
            // If even this fails, the transport keeps the memory.
            let _ = self.controller.halt();
        }
    }
}

impl Drop for QueueSet {
    fn drop(&mut self) {
        if self.ask(|set| Request::Release { set }).is_none() {
            self.delete();
        }
        self.controller.state.lock().used_ids.retain(|&id| !self.ids.contains(&id.into()));
    }
}
