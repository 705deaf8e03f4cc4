//! `nvm::Array`: scripts of calls for each thread, on the host build and on a GPU.

mod cases;
mod stress;
#[rustfmt::skip]
mod sys;

use std::sync::Arc;

use nvm_gpu::{
    Result,
    gpu::{Device, DeviceMemory, Grid, Kernel, Program, QueueOptions, StreamHandle},
    storage::{
        Drive, Launcher,
        array::{
            ArrayId, ArrayShape, Claims, Lender,
            sys::{nvm_array, nvm_array_counts},
        },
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
    lender: Lender,
    kernel: Kernel<array_params>,
    array: nvm_array,
}

impl Player {
    fn new(
        device: &Arc<dyn Device>,
        drive: &Drive,
        options: &QueueOptions,
        shape: &ArrayShape,
    ) -> Self {
        let launcher = Launcher::open(device, drive, options).unwrap();
        let kernel = Kernel::load(&**device, &KERNEL, launcher.queues().defines()).unwrap();
        let mut lender = Lender::new(launcher, &Claims::new(drive));
        Self { array: lender.create_array(shape).unwrap(), lender, kernel }
    }

    /// One launch, which leaves its results in `scripts`.
    fn play(&mut self, scripts: &mut Scripts) -> Result<()> {
        let device = self.lender.queues().device().clone();
        let length = scripts.steps.iter().map(Vec::len).max().unwrap();
        let padded = |script: &Vec<_>| {
            [&script[..], &vec![Default::default(); length - script.len()]].concat()
        };
        let all: Vec<array_step> = scripts.steps.iter().flat_map(padded).collect();
        let (steps, memory) =
            (DeviceMemory::with(&device, &all)?, DeviceMemory::with(&device, &scripts.memory)?);
        let params = array_params {
            array: self.array,
            steps: steps.address(),
            memory: memory.address(),
            threads: scripts.steps.len() as u32,
            length: length as u32,
        };
        // SAFETY: this is the kernel's structure, all that it names outlives the wait, and the default
        // stream is always there.
        let result = unsafe {
            self.lender.begin(StreamHandle(0))?;
            self.kernel.launch(Grid::covering(params.threads), &params).unwrap().wait().unwrap();
            self.lender.end(StreamHandle(0), &mut || false)
        };
        let all: Vec<array_step> = steps.to_vec(0, all.len())?;
        for (script, played) in scripts.steps.iter_mut().zip(all.chunks(length)) {
            script.iter_mut().zip(played).for_each(|(step, played)| *step = *played);
        }
        memory.download(0, &mut scripts.memory[..])?;
        result
    }

    fn counts(&self) -> nvm_array_counts {
        self.lender.counts(ArrayId::of(&self.array)).unwrap()
    }

    fn flush(&mut self) -> Result<()> {
        self.lender.flush(ArrayId::of(&self.array), &mut || false)
    }

    fn close(&mut self) -> Result<()> {
        self.lender.close(ArrayId::of(&self.array), &mut || false)
    }
}
