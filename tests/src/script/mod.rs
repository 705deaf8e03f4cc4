//! Running a script for each GPU thread, and random scripts that are checked against a model.

pub mod command;
#[rustfmt::skip]
pub mod sys;

use std::sync::Arc;

use nvm_gpu::{
    Buffer, Queues, Result,
    internals::{
        cuda::{Device, DeviceMemory, Grid, Kernel, Program},
        queue::{Outcome, Progress, QueueConfig, sys::NVM_OK},
        volume::Volume,
    },
};

use self::sys::*;
use crate::rig;

pub const KERNEL: Program =
    nvm_gpu::program!(nvm_script, "", "script.cu", ["script.cuh", "script.h"]);
pub const BLOCK_KERNEL: Program =
    nvm_gpu::program!(nvm_block_script, "", "block_script.cu", ["script.cuh", "script.h"]);

/// Who shares a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Device,
    /// Each block of this many threads has a `BlockQueue`.
    Block(u32),
}

impl Scope {
    /// With blocks of two warps.
    pub const BOTH: [Self; 2] = [Self::Device, Self::Block(64)];

    pub fn grid(self, threads: u32) -> Grid {
        match self {
            Self::Device => Grid::covering(threads),
            Self::Block(block_threads) => {
                Grid { blocks: threads.div_ceil(block_threads), block_threads, resident: false }
            }
        }
    }
}

pub type Script = Vec<script_step>;

pub fn step(action: script_action, block: u64, blocks: u32, offset: u64) -> script_step {
    script_step { action, block, blocks, offset, ..Default::default() }
}

pub fn wait(action: script_action, target: usize) -> script_step {
    script_step { action, target: target as u32, ..Default::default() }
}

pub fn checksum(bytes: &[u8]) -> u64 {
    let words = bytes.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word));
    words.fold(0, |sum, word| sum.wrapping_mul(31).wrapping_add(word))
}

pub struct Player {
    pub queues: Queues<()>,
    device: Arc<dyn Device>,
    kernel: Kernel<script_params>,
    scope: Scope,
}

impl Player {
    pub fn new(device: &Arc<dyn Device>, drive: &Volume, options: &QueueConfig) -> Self {
        let queues = Queues::open(device, drive, options).unwrap();
        Self {
            kernel: queues.load(&KERNEL, &[]).unwrap(),
            device: device.clone(),
            queues,
            scope: Scope::Device,
        }
    }

    /// Plays later scripts at `scope`, on the same queues.
    pub fn at(&mut self, scope: Scope) -> &mut Self {
        let program = if scope == Scope::Device { KERNEL } else { BLOCK_KERNEL };
        (self.kernel, self.scope) = (self.queues.load(&program, &[]).unwrap(), scope);
        self
    }

    /// Runs a thread for each script, and leaves the results in the steps.
    pub fn play(
        &mut self,
        buffer: &Buffer<()>,
        scripts: &mut [Script],
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let length = scripts.iter().map(Vec::len).max().unwrap();
        let padded = |script: &Script| {
            script.clone().into_iter().chain(std::iter::repeat(script_step::default())).take(length)
        };
        let mut steps: Script = scripts.iter().flat_map(padded).collect();
        let memory = DeviceMemory::with(&self.device, &steps).unwrap();
        let params = script_params {
            drive: self.queues.descriptor(),
            buffer: buffer.descriptor(),
            steps: memory.address(),
            threads: scripts.len() as u32,
            length: length as u32,
        };
        // SAFETY: this is the kernel's structure, and all that it names outlives the call.
        let outcome = unsafe {
            self.queues.run(&self.kernel, self.scope.grid(params.threads), &params, progress)
        };
        // A GPU that has trapped gives nothing back.
        if let Err(error) = memory.download(0, &mut steps[..]) {
            return outcome.and(Err(error));
        }
        for (script, played) in scripts.iter_mut().zip(steps.chunks(length)) {
            let count = script.len();
            script.copy_from_slice(&played[..count]);
        }
        outcome
    }

    /// The same with a buffer of its own.
    pub fn play_alone(&mut self, scripts: &mut [Script]) -> Result<Outcome> {
        let buffer = self.queues.buffer(1 << 20).unwrap();
        self.play(&buffer, scripts, None)
    }
}

/// Random scripts. Each thread has blocks of its own, which it reads and writes in bursts: it submits
/// a whole burst, and only then waits for its requests, in any order.
#[derive(Clone, Copy, Debug)]
pub struct Stress {
    pub seed: u64,
    pub threads: usize,
    pub bursts: usize,
    pub longest_burst: usize,
    pub most_blocks: u32,
    /// Whether all threads make the same calls, and so stay together.
    pub in_step: bool,
    pub first_block: u64,
}

/// A request's step and what it must have read, or will write.
struct Expectation {
    thread: usize,
    step: usize,
    data: Vec<u8>,
}

impl Stress {
    fn blocks_per_thread(&self) -> u64 {
        self.longest_burst as u64 * u64::from(self.most_blocks)
    }

    /// Returns the scripts and the buffer's first contents, and leaves the drive's last in `model`.
    fn write_scripts(
        &self,
        shift: u32,
        model: &mut [u8],
        reads: &mut Vec<Expectation>,
    ) -> (Vec<Script>, Vec<u8>) {
        let (mut random, mut buffer, mut scripts) =
            (fastrand::Rng::with_seed(self.seed), Vec::new(), Vec::new());
        for thread in 0..self.threads {
            let mut calls =
                fastrand::Rng::with_seed(if self.in_step { self.seed } else { random.u64(..) });
            let mut script = Script::new();
            for _ in 0..calls.usize(usize::from(self.in_step)..=self.bursts) {
                let mut unfinished = Vec::new();
                for part in 0..calls.u64(1..=self.longest_burst as u64) {
                    let blocks = random.u32(1..=self.most_blocks);
                    let block = thread as u64 * self.blocks_per_thread()
                        + part * u64::from(self.most_blocks);
                    let data =
                        &mut model[(block << shift) as usize..][..(blocks as usize) << shift];
                    // The gaps give every alignment, and show a transfer that runs over.
                    buffer.resize(buffer.len() + 16 * random.usize(1..40), 0xee);
                    let offset = buffer.len() as u64;
                    let (kind, blocking) =
                        ([0, 0, 0, 0, 1, 1, 1, 2][calls.usize(..8)], calls.u8(..4) == 0);
                    if kind == 1 {
                        random.fill(data);
                        buffer.extend_from_slice(data);
                    } else if kind == 0 {
                        reads.push(Expectation { thread, step: script.len(), data: data.to_vec() });
                        buffer.resize(buffer.len() + data.len(), 0xee);
                    }
                    if !blocking {
                        unfinished.push(script.len());
                    }
                    let action = kind + if blocking { SCRIPT_READ } else { SCRIPT_SUBMIT_READ };
                    script.push(step(action, self.first_block + block, blocks, offset));
                }
                calls.shuffle(&mut unfinished);
                let how = |target| {
                    wait(if calls.u8(..3) == 0 { SCRIPT_POLL } else { SCRIPT_WAIT }, target)
                };
                script.extend(unfinished.into_iter().map(how));
            }
            script.push(script_step::default());
            scripts.push(script);
        }
        buffer.resize(buffer.len() + 16, 0xee);
        (scripts, buffer)
    }

    /// The drive's bytes that it uses.
    pub fn bytes(&self, drive: &Volume) -> usize {
        ((self.threads as u64 * self.blocks_per_thread()) << drive.block_shift()) as usize
    }

    /// Plays it on a drive that holds `model` from `first_block` on, and checks every request's status,
    /// what each read saw when it ended, the whole buffer, and the number of commands.
    pub fn play(&self, player: &mut Player, model: &mut [u8]) -> Outcome {
        let (drive, mut reads) = (player.queues.descriptor(), Vec::new());
        let (mut scripts, mut expected) = self.write_scripts(drive.block_shift, model, &mut reads);
        let buffer = player.queues.buffer(expected.len()).unwrap();
        buffer.with_memory(|memory| memory.upload(0, &expected[..])).unwrap();
        let outcome = player.play(&buffer, &mut scripts, None);
        let outcome = outcome.unwrap_or_else(|error| panic!("{self:?}: {error}"));

        let mut commands = 0;
        for step in scripts
            .iter()
            .flatten()
            .filter(|step| (SCRIPT_READ..=SCRIPT_SUBMIT_FLUSH).contains(&step.action))
        {
            assert_eq!((step.ended, step.code), (1, NVM_OK), "{self:?}: {step:?}");
            let flushes = matches!(step.action, SCRIPT_FLUSH | SCRIPT_SUBMIT_FLUSH);
            // Commands end where a stripe's units do, and at I/O boundaries.
            let unit = |block: &u64| {
                (drive.unit_shift > 0 || drive.members > 1).then(|| block >> drive.unit_shift)
            };
            let blocks: Vec<_> = (step.block..step.block + u64::from(step.blocks)).collect();
            let parts = blocks.chunk_by(|a, b| unit(a) == unit(b));
            let moves = parts.map(|part| (part.len() as u64).div_ceil(1 << drive.command_shift));
            commands += if flushes { drive.members.into() } else { moves.sum::<u64>() };
        }
        assert_eq!(outcome.commands, commands, "{self:?}");
        for Expectation { thread, step, data } in reads {
            let step = &scripts[thread][step];
            assert_eq!(
                step.checksum,
                checksum(&data),
                "{self:?}: thread {thread} saw wrong data: {step:?}"
            );
            expected[step.offset as usize..][..data.len()].copy_from_slice(&data);
        }
        assert!(
            buffer.with_memory(|memory| memory.to_vec::<u8>(0, expected.len())).unwrap()
                == expected,
            "{self:?}: the buffer is wrong"
        );
        outcome
    }

    /// Plays it twice, once at each scope, in an order that the seed sets. The second launch reads what the
    /// first wrote, on queues that are part of the way round. Returns the first one's outcome.
    pub fn play_at_both_scopes(&self, player: &mut Player, model: &mut [u8]) -> Outcome {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut scopes = [Scope::Device, Scope::Block(32 << random.u32(..3))];
        random.shuffle(&mut scopes);
        let outcome = self.play(player.at(scopes[0]), model);
        Self { seed: !self.seed, ..*self }.play(player.at(scopes[1]), model);
        outcome
    }

    /// Plays it at both scopes on a drive that holds the test pattern, and then has the CPU read the drive.
    pub fn check(&self, device: &Arc<dyn Device>, drive: &Volume, options: &QueueConfig) {
        let shift = drive.block_shift();
        let mut model = rig::pattern_bytes(self.first_block << shift, self.bytes(drive));
        let mut player = Player::new(device, drive, options);
        self.play_at_both_scopes(&mut player, &mut model);
        drop(player);
        let found = rig::read(drive, self.first_block, model.len() as u64 >> shift).unwrap();
        assert!(found == model, "{self:?}: the drive is wrong");
    }
}
