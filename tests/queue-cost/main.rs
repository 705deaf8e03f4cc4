//! Submits and reaps 4 KiB reads one at a time, which shares no doorbell among them.
//! `scripts/queue-cost.sh` counts the instructions in the two `measured_` functions; this program
//! checks that they allocate nothing.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nvm_gpu::{
    Result,
    internals::{
        dma::{Contiguity, Length},
        driver::Controller,
        soft::{EmuConfig, Workers},
        spec::io,
        transport::{DriveKind, SoftTransport},
        volume::{CpuQueue, Member, Pipeline, Volume, VolumeOptions},
    },
};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[inline(never)]
fn measured_submit(
    pipeline: &mut Pipeline<'_>,
    block: u64,
    blocks: u32,
    offset: u64,
) -> Result<()> {
    pipeline.submit(io::READ, block, blocks, offset)?;
    pipeline.ring()
}

#[inline(never)]
fn measured_reap(pipeline: &mut Pipeline<'_>) -> Result<Option<u16>> {
    pipeline.poll()
}

fn without_allocating(work: impl FnOnce() -> bool) {
    let before = ALLOCATIONS.load(Relaxed);
    assert!(work(), "a read failed");
    assert_eq!(ALLOCATIONS.load(Relaxed), before, "the queue allocated");
}

fn main() -> Result<()> {
    let reads: u64 =
        env::args().nth(1).and_then(|count| count.parse().ok()).expect("usage: queue-cost READS");
    let config = EmuConfig::parse("")?;
    let (shape, (workers, controller)) = (config.shape.clone(), Workers::stepped(config)?);
    let transport = SoftTransport::new(DriveKind::Emu, shape, Box::new(workers));
    let drive =
        Volume::from(Member::on(&Controller::open("emu", transport)?, &VolumeOptions::default())?);
    let buffer = drive.allocate(Length(1 << 16), Contiguity::Any)?;
    let mut queue = CpuQueue::new(&drive, 32, Duration::from_secs(10))?;
    let mut pipeline = queue.pipeline(&buffer.mappings)?;
    for read in 0..reads {
        let (block, blocks, offset) = std::hint::black_box((read * 8, 8, read % 16 * 4096));
        without_allocating(|| measured_submit(&mut pipeline, block, blocks, offset).is_ok());
        controller.step(0);
        without_allocating(|| matches!(measured_reap(&mut pipeline), Ok(Some(_))));
    }
    Ok(())
}
