//! Many mixed reads and writes from divergent lanes, with reordering and tails: over a billion on a
//! GPU.

use std::sync::Arc;

use nvm_gpu::internals::{
    cuda::{Device, DeviceMemory, Kernel, Program},
    dma::Length,
    queue::{GpuQueues, QueueConfig},
};

use crate::{
    rig,
    script::{Scope, sys::*},
};

pub const KERNEL: Program =
    nvm_gpu::program!(nvm_soak, "script/", "soak.cu", ["soak.cuh", "soak.h"]);
pub const BLOCK_KERNEL: Program =
    nvm_gpu::program!(nvm_block_soak, "script/", "block_soak.cu", ["soak.cuh", "soak.h"]);

on_simulator_and_gpu![no_byte_is_wrong, a_lost_transfer_is_noticed];

fn soak(
    device: &Arc<dyn Device>,
    scope: Scope,
    keys: &str,
    seed: u64,
    threads: u32,
    commands: u32,
) -> soak_totals {
    let name = format!("emu-gpu:size=1G,queues=512,reorder=1,tail=1ms@0.0001{keys}");
    let options = QueueConfig {
        threads: threads.into(),
        queues: Some(threads.div_ceil(128)),
        request_bytes: SOAK_BLOCK_BYTES.into(),
        timeout: rig::TIMEOUT,
        ..QueueConfig::default()
    };
    let drive = rig::open_for(device, &name);
    let mut queues = GpuQueues::open(device, &drive, &options).unwrap();
    let program = if scope == Scope::Device { KERNEL } else { BLOCK_KERNEL };
    let kernel = Kernel::load(&**device, &program, queues.defines()).unwrap();
    let places = u64::from(threads * SOAK_PLACES);
    let buffer = queues.buffer(Length(places * u64::from(SOAK_BLOCK_BYTES))).unwrap();
    let completions = DeviceMemory::new(device, Length(places * 16)).unwrap();
    let totals = DeviceMemory::with(device, &[soak_totals::default()]).unwrap();
    let params = soak_params {
        drive: queues.descriptor(),
        buffer: buffer.descriptor(),
        completions: completions.address(),
        totals: totals.address(),
        seed,
        threads,
        commands,
    };
    // SAFETY: this is the kernel's structure, and all that it names outlives the call.
    let outcome = unsafe { queues.run(&kernel, scope.grid(threads), &params) };
    let (outcome, totals) = (outcome.unwrap(), totals.to_vec::<soak_totals>(0, 1).unwrap()[0]);
    println!("{name}: {totals:?} in {:.1?}", outcome.elapsed);
    assert_eq!(outcome.commands, totals.reads + totals.writes);
    assert!(outcome.commands >= u64::from(threads) * u64::from(commands));
    totals
}

fn no_byte_is_wrong(device: &Arc<dyn Device>) {
    let (seeds, threads, commands) =
        if device.info().is_simulator() { (2, 200, 50) } else { (4, 65536, 3840) };
    for seed in 0..seeds {
        let scope = [Scope::Device, Scope::Block(128)][seed as usize % 2];
        assert_eq!(soak(device, scope, &format!(",seed={seed}"), seed, threads, commands).wrong, 0);
    }
}

/// With one thread the commands have a fixed order, and among these are reads and writes.
fn a_lost_transfer_is_noticed(device: &Arc<dyn Device>) {
    let noticed =
        (10..16).filter(|n| soak(device, Scope::Device, &format!(",lose={n}"), 0, 1, 40).wrong > 0);
    // A lost write that is overwritten before it is read does no harm.
    assert!(noticed.count() >= 4);
}
