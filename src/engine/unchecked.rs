//! Launches that did not wait: what their kernels and graphs may still be using.

use std::{
    any::Any,
    sync::{Arc, Weak},
};

use super::{array::cache::Cache, pins::View, range_lock::Writing};
use crate::{
    Result,
    cuda::{Launch, Stream},
};

/// What a launch keeps for its kernels.
#[derive(Default)]
pub struct Held {
    /// Kernels may name any buffer, so none is freed until they have ended.
    pub buffers: Vec<Arc<dyn Any + Send + Sync>>,
    pub writing: Option<Writing>,
    pub view: Option<View>,
}

#[derive(Default)]
pub struct Unchecked {
    /// The ends of those that ran on a stream.
    pub marks: Vec<Box<dyn Launch>>,
    /// How many of them are the last launch's.
    pub last_marks: usize,
    /// The graphs into which the others were captured.
    pub graphs: Vec<Weak<()>>,
    /// Arrays that have been closed, but that a graph may name.
    pub closed: Vec<Cache>,
    pub held: Held,
}

impl Unchecked {
    /// Keeps what one more launch held. The first view stays: no later pins are made while it is stale.
    pub fn add(&mut self, Held { buffers, writing, view }: Held) {
        let own = &mut self.held;
        own.buffers.retain(|known| !buffers.iter().any(|buffer| Arc::ptr_eq(known, buffer)));
        own.buffers.extend(buffers);
        (own.writing, own.view) = (own.writing.take().or(writing), own.view.take().or(view));
    }

    /// Makes later work on `streams` wait for the kernels so far.
    ///
    /// # Safety
    /// They must be live streams.
    pub unsafe fn precede(&mut self, streams: &[Stream]) -> Result<()> {
        let ended = self.marks.iter_mut().map_while(|mark| mark.poll().ok().flatten()).count();
        self.marks.drain(..ended);
        // Each launch comes after those before it, so the last one speaks for all.
        for mark in self.marks.iter_mut().rev().take(self.last_marks) {
            // SAFETY: the caller's promise.
            streams.iter().try_for_each(|&stream| unsafe { mark.precede(stream) })?;
        }
        Ok(())
    }
}
