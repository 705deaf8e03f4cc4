//! Loading from files by plain reads on several threads, and the GPU's copy engine.
//!
//! A load reads each byte once, often in a new process. Queues, a compiled kernel and a mapping's page
//! tables would take as long to make as the bytes take to arrive.

use std::{
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::RwLock;

use super::steps::{Piece, Steps, bytes_of};
use crate::{
    Error, Result,
    cuda::{Device, PinnedMemory},
    file::{self, BulkReader, BulkSource, FileSet},
    nvme::{
        dma::{Guard, HostMemory, Length},
        spec::PAGE,
    },
    wait,
};

/// What a thread reads and then copies. It fits a core's own cache.
const STEP_BYTES: u64 = 2 << 20;
/// More only wait for the link.
const MOST_THREADS: usize = 16;

/// What the threads of one load share. A thread that is stuck in the file system is left behind with it.
struct Load {
    source: BulkSource,
    steps: Steps,
    next_step: AtomicUsize,
    /// One step's room for each thread.
    staging: Arc<HostMemory>,
    _pinned: Guard,
    device: Option<Arc<dyn Device>>,
    /// Whether the caller is still waiting. Its memory is written only under this lock, and while that is so.
    is_wanted: RwLock<bool>,
}

impl Load {
    /// Reads `piece` straight to its place in host memory, and returns whether it could. A read that could
    /// get stuck must go through a buffer instead, since the caller may give up on it.
    fn read_to_host(&self, piece: &Piece, reader: &mut BulkReader) -> bool {
        let Some(cached) = reader.prefetch(piece.offset..piece.offset + piece.bytes) else {
            return false;
        };
        let is_wanted = self.is_wanted.read();
        // SAFETY: the caller of `load` vouches for the place, and is still waiting.
        *is_wanted
            && cached.read_now(unsafe {
                slice::from_raw_parts_mut(piece.place as *mut u8, piece.bytes as usize)
            })
    }

    /// Reads `step` into `buffer`, and copies it on. A copy may not span two allocations, even if one follows
    /// the other.
    fn copy(&self, step: &[Piece], reader: &mut BulkReader, buffer: &mut [u8]) -> Result<()> {
        let follows = |one: &Piece, next: &Piece| {
            one.array == next.array && one.place + one.bytes == next.place
        };
        for pieces in step.chunk_by(follows) {
            if self.device.is_none() && pieces.iter().all(|it| self.read_to_host(it, reader)) {
                continue;
            }
            let (first, data) = (pieces[0].place, &mut buffer[..bytes_of(pieces) as usize]);
            for piece in pieces {
                reader.read(
                    piece.offset,
                    &mut data[(piece.place - first) as usize..][..piece.bytes as usize],
                )?;
            }
            let is_wanted = self.is_wanted.read();
            // SAFETY: the caller of `load` vouches for the places, and is still waiting.
            unsafe {
                match &self.device {
                    _ if !*is_wanted => break,
                    Some(device) => device.upload(first, data)?,
                    None => ptr::copy_nonoverlapping(data.as_ptr(), first as *mut u8, data.len()),
                }
            }
        }
        Ok(())
    }

    /// Takes steps until none is left, as the thread `number`. `results` gets the bytes of each.
    fn work(&self, number: u64, results: &Sender<Result<u64>>) {
        let (mut reader, start) =
            (self.source.reader(), self.staging.pointer(number * STEP_BYTES, STEP_BYTES));
        // SAFETY: this part of the memory is this thread's alone, and each copy from it has ended when it
        // returns.
        let buffer = unsafe { slice::from_raw_parts_mut(start, STEP_BYTES as usize) };
        while let Some(step) = self.steps.steps.get(self.next_step.fetch_add(1, Relaxed)) {
            let step = &self.steps.pieces[step.clone()];
            // A caller that has given up wants no result.
            let _ = results.send(self.copy(step, &mut reader, buffer).map(|()| bytes_of(step)));
        }
    }

    /// Starts up to `threads`. With fewer, the load is only slower.
    fn start(self: &Arc<Self>, threads: u64) -> Result<Receiver<Result<u64>>> {
        let (sender, results) = crossbeam_channel::unbounded();
        for number in 0..threads {
            let (load, sender) = (self.clone(), sender.clone());
            let work = move || {
                load.work(number, &sender);
                // The channel ends after this, so a caller that waits for its end finds the files free.
                drop(load);
            };
            match thread::Builder::new().name("nvm-load".into()).spawn(work) {
                Err(cause) if number == 0 => return Err(Error::os("cannot start a thread", cause)),
                Err(_) => break,
                Ok(_) => {}
            }
        }
        Ok(results)
    }
}

/// Reads `runs` of `files`, whose places are addresses. `arrived` gets the bytes of each step. It is an error
/// if no step ends within `timeout`.
///
/// # Safety
/// Each place must be memory of `device`, or without one of the host, that nothing else is using.
pub unsafe fn load(
    files: &Arc<FileSet>,
    runs: Vec<Piece>,
    device: Option<&Arc<dyn Device>>,
    threads: usize,
    timeout: Duration,
    mut arrived: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let steps = Steps::new(runs, STEP_BYTES);
    let count = steps.steps.len();
    let threads = threads.min(MOST_THREADS).min(count) as u64;
    let length = Length(threads * STEP_BYTES);
    let pinned = device.map(|device| PinnedMemory::new(&**device, length)).transpose()?;
    let staging = match &pinned {
        Some(pinned) => Arc::clone(pinned),
        None => Arc::new(HostMemory::anonymous(length.padded(PAGE)?)?),
    };
    let load = Arc::new(Load {
        source: BulkSource::new(files.clone()),
        steps,
        next_step: AtomicUsize::new(0),
        staging,
        _pinned: Box::new(pinned),
        device: device.cloned(),
        is_wanted: RwLock::new(true),
    });
    let results = load.start(threads)?;
    let follow = |_| {
        let stuck = || file::stuck().context(format!("cannot load {}", files.name()));
        arrived(wait::receive(&results, timeout)?.ok_or_else(stuck)??)?;
        wait::check_interrupt()
    };
    let loaded = (0..count).try_for_each(follow);
    load.next_step.store(count, Relaxed);
    *load.is_wanted.write() = false;
    if loaded.is_ok() {
        // Each thread has ended its last step, and only has to let go.
        let _ = results.recv();
    }
    loaded
}
