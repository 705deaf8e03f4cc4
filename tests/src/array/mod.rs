//! `nvm::Array`: scripts of calls for each thread, on the CPU simulator and on a GPU.

mod atomics;
mod bytes;
mod cases;
mod drive;
mod lists;
mod stress;
#[rustfmt::skip]
mod sys;

use std::sync::Arc;

use nvm_gpu::{
    Array, ArrayCounts, ArrayOptions, Queues, Result,
    internals::{
        cuda::{Device, DeviceMemory, Grid, Kernel, Program},
        engine::ArrayShape,
        queue::{Outcome, QueueConfig},
        volume::Volume,
    },
};

use self::sys::*;

pub const KERNEL: Program = nvm_gpu::program!(nvm_array_player, "", "player.cu", ["player.h"]);

/// Each thread's steps, and the memory of their items.
#[derive(Default)]
struct Scripts {
    steps: Vec<Vec<array_step>>,
    memory: Vec<u32>,
}

impl Scripts {
    fn new(threads: usize) -> Self {
        Self { steps: vec![Vec::new(); threads.next_multiple_of(32)], memory: vec![0] }
    }

    /// Adds a step, whose memory starts as `items`.
    fn push(&mut self, thread: usize, call: array_call, first: u64, items: &[u32]) -> array_step {
        let (place, count) = (self.memory.len() as u64, items.len() as u32);
        self.memory.extend(items);
        let step = array_step { first, place, count, call, status: !0, reserved: 0 };
        self.steps[thread].push(step);
        step
    }

    fn items(&self, step: &array_step) -> &[u32] {
        &self.memory[step.place as usize..][..step.count as usize]
    }

    fn all(&self) -> impl Iterator<Item = &array_step> {
        self.steps.iter().flatten()
    }
}

struct Player {
    queues: Queues<()>,
    device: Arc<dyn Device>,
    kernel: Kernel<array_params>,
    array: Array,
}

impl Player {
    fn new(
        device: &Arc<dyn Device>,
        drive: &Volume,
        options: &QueueConfig,
        shape: &ArrayShape,
    ) -> Self {
        Self::on(device, Queues::open(device, drive, options).unwrap(), &(*shape).into())
    }

    fn on(device: &Arc<dyn Device>, queues: Queues<()>, options: &ArrayOptions) -> Self {
        let (kernel, array) = (queues.load(&KERNEL, &[]).unwrap(), queues.array(options).unwrap());
        Self { queues, device: device.clone(), kernel, array }
    }

    /// The same with its kernel held to few registers, as a user's launch bounds may do.
    fn spilling(self) -> Self {
        Self { kernel: self.queues.load(&KERNEL, &["FEW_REGISTERS"]).unwrap(), ..self }
    }

    /// One launch, which leaves its results in `scripts`.
    fn play(&mut self, scripts: &mut Scripts) -> Result<Outcome> {
        let device = self.device.clone();
        let length = scripts.steps.iter().map(Vec::len).max().unwrap();
        let padded = |script: &Vec<_>| {
            [&script[..], &vec![Default::default(); length - script.len()]].concat()
        };
        let all: Vec<array_step> = scripts.steps.iter().flat_map(padded).collect();
        let (steps, memory) =
            (DeviceMemory::with(&device, &all)?, DeviceMemory::with(&device, &scripts.memory)?);
        let params = array_params {
            array: self.array.descriptor(),
            steps: steps.address(),
            memory: memory.address(),
            threads: scripts.steps.len() as u32,
            length: length as u32,
        };
        // SAFETY: this is the kernel's structure, and all that it names outlives the call.
        let result =
            unsafe { self.queues.run(&self.kernel, Grid::covering(params.threads), &params, None) };
        let all: Vec<array_step> = steps.to_vec(0, all.len())?;
        for (script, played) in scripts.steps.iter_mut().zip(all.chunks(length)) {
            script.iter_mut().zip(played).for_each(|(step, played)| *step = *played);
        }
        memory.download(0, &mut scripts.memory[..])?;
        result
    }

    fn counts(&self) -> ArrayCounts {
        self.array.counts().unwrap()
    }

    fn flush(&mut self) -> Result<()> {
        self.array.flush()
    }

    fn close(&mut self) -> Result<()> {
        self.array.clone().close()
    }
}
