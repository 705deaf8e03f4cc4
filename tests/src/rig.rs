//! What many tests need: drives, buffers and data.

use std::{fs, path::Path, sync::Arc, time::Duration};

use nvm_gpu::{
    Drive, QueueOptions, Queues, Result,
    internals::{
        cuda::Device,
        dma::{Contiguity, DmaMemory, Length},
        driver::Controller,
        pattern,
        spec::Command,
        transport::Transport,
        volume::{CpuQueue, Member, Target, Volume, VolumeOptions},
    },
    raw::Gpu,
};
use tempfile::{NamedTempFile, TempPath};

/// Long enough for a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub fn writable() -> VolumeOptions {
    VolumeOptions { writable: true, ..VolumeOptions::default() }
}

pub fn open(name: impl AsRef<Path>, options: &VolumeOptions) -> Volume {
    Volume::open(&Target::parse(name.as_ref().as_os_str()).unwrap(), options).unwrap()
}

pub fn open_for(device: &Arc<dyn Device>, name: &str) -> Volume {
    open(name, &VolumeOptions { writable: true, ..nvm_gpu_sim::volume_options(Some(device)) })
}

/// A writable stripe of drives.
pub fn stripe_for(device: &Arc<dyn Device>, names: &[impl AsRef<Path>], unit: u64) -> Volume {
    let parse = |name: &Path| Target::parse(name.as_os_str()).unwrap();
    let targets: Vec<_> = names.iter().map(|name| parse(name.as_ref())).collect();
    let options = VolumeOptions { writable: true, ..nvm_gpu_sim::volume_options(Some(device)) };
    Volume::open_stripe(&targets, unit, &options).unwrap()
}

pub fn on_transport(
    name: &str,
    transport: Arc<dyn Transport>,
    options: &VolumeOptions,
) -> Result<Volume> {
    Member::on(&Controller::open(name, transport)?, options).map(Volume::from)
}

pub fn region(drive: &Volume, bytes: u64) -> DmaMemory {
    drive.allocate(Length(bytes), Contiguity::Any).unwrap()
}

/// Runs one command as it is, on a single drive.
///
/// # Safety
/// The drive will read or write whatever memory the command names.
pub unsafe fn run_raw(queue: &mut CpuQueue, data: &DmaMemory, command: Command) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { queue.pipeline(&data.mappings)?.run_alone(0, command, TIMEOUT) }
}

/// Writes a register or a doorbell that names no memory.
pub fn write_register(transport: &dyn Transport, offset: u64, value: u32) {
    // SAFETY: the tests' controllers check every address that they are given.
    unsafe { transport.write32(offset, value) }
}

/// A few of a program's queues, on any device.
pub fn queues(drive: &Drive, device: &Arc<dyn Device>) -> Queues<()> {
    QueueOptions::new().requests(32).create_raw(drive, &Gpu::from_device(device.clone())).unwrap()
}

pub fn queue(drive: &Volume) -> CpuQueue {
    CpuQueue::new(drive, 32, TIMEOUT).unwrap()
}

/// Reads through a new CPU queue, over poison.
pub fn read(drive: &Volume, block: u64, blocks: u64) -> Result<Vec<u8>> {
    let mut data = vec![0; (blocks << drive.block_shift()) as usize];
    let buffer = region(drive, data.len() as u64);
    buffer.memory.fill(0, data.len() as u64, 0xee);
    let mut queue = CpuQueue::new(drive, 32, TIMEOUT).unwrap();
    queue.read(block, blocks, &buffer.mappings, 0)?;
    buffer.memory.read(0, &mut data);
    Ok(data)
}

/// Writes and flushes through a new CPU queue.
pub fn write(drive: &Volume, block: u64, data: &[u8]) -> Result<()> {
    let (buffer, mut queue) = (region(drive, data.len() as u64), queue(drive));
    buffer.memory.write(0, data);
    queue.write(block, data.len() as u64 >> drive.block_shift(), &buffer.mappings, 0)?;
    queue.flush()
}

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn pattern_bytes(offset: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    pattern::fill(&mut bytes, offset, 0);
    bytes
}

/// A file on a disk: `/tmp` may be in memory, where nothing is ever uncached.
pub fn file_with(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new_in("/var/tmp").unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// A file on a disk that nobody has open. One that has a writer is neither pinned nor cached.
pub fn closed_file_with(bytes: &[u8]) -> TempPath {
    file_with(bytes).into_temp_path()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("succeeded, but should fail with: {expected}") };
    assert!(
        error.to_string().contains(expected),
        "failed with: {error}\nbut should with: {expected}"
    );
}

/// Random reads and writes of any size and buffer offset through a CPU queue, against a model of
/// the drive's first bytes.
pub fn exercise_cpu_queue(drive: &Volume, model: &mut [u8], seed: u64, depth: u32) {
    let (mut random, shift) = (fastrand::Rng::with_seed(seed), drive.block_shift());
    let (all, size) = (model.len() as u64 >> shift, model.len() as u64 + 16384);
    let buffer = region(drive, size);
    let mut queue = CpuQueue::new(drive, depth, TIMEOUT).unwrap();
    for _ in 0..60 {
        let most = if random.u8(..6) == 0 { all } else { all.min(24) };
        let blocks = random.u64(1..=most);
        let block = random.u64(..=all - blocks);
        let offset = 4096 + [0, 512, 4 * random.u64(..2048)][random.usize(..3)];
        let part = &mut model[(block << shift) as usize..][..(blocks << shift) as usize];
        if random.bool() {
            random.fill(part);
            buffer.memory.write(offset, part);
            queue.write(block, blocks, &buffer.mappings, offset).unwrap();
        } else {
            let mut found = vec![0; part.len() + 8];
            buffer.memory.fill(offset - 4, found.len() as u64, 0xee);
            queue.read(block, blocks, &buffer.mappings, offset).unwrap();
            buffer.memory.read(offset - 4, &mut found);
            let expected = [&[0xee; 4], &*part, &[0xee; 4]].concat();
            assert!(
                found == expected,
                "seed {seed}: {blocks} blocks from {block} to offset {offset}"
            );
        }
    }
    queue.flush().unwrap();
}
