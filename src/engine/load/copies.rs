//! Loading from files by plain reads on several threads, and the GPU's copy engine.
//!
//! A load reads each byte once, often in a new process. Queues, a compiled kernel and a mapping's page
//! tables would take as long to make as the bytes take to arrive.

use std::{
    slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use crossbeam_channel::RecvTimeoutError;

use super::{
    prefetch::Prefetcher,
    steps::{Entry, Steps, bytes_of},
};
use crate::{
    Error, Result,
    cuda::{Device, PinnedMemory},
    file::{Files, Reader},
    nvme::dma::Length,
    wait,
};

/// What a thread reads and then copies. It fits a core's own cache.
const STEP_BYTES: u64 = 2 << 20;
/// More only wait for the link.
const MOST_THREADS: usize = 16;
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(20);

/// Reads a step into `buffer`, and copies it on. A copy may not span two allocations, even if one
/// follows the other.
///
/// # Safety
/// Each place must be memory of `device`.
unsafe fn copy(
    step: &[Entry],
    read: &mut Reader,
    buffer: &mut [u8],
    device: &dyn Device,
) -> Result<()> {
    for runs in step.chunk_by(|[_, bytes, place, array], next| [place + bytes, *array] == next[2..])
    {
        let (first, data) = (runs[0][2], &mut buffer[..bytes_of(runs) as usize]);
        for &[offset, bytes, place, _] in runs {
            read(offset, &mut data[(place - first) as usize..][..bytes as usize])?;
        }
        // SAFETY: the caller's promise.
        unsafe { device.upload(first, data) }?;
    }
    Ok(())
}

/// Reads `ranges` of `files`, whose places are addresses. `arrived` gets the bytes of each step.
///
/// # Safety
/// Each place must be memory of `device`, or without one of the host, that nothing else is using.
pub unsafe fn load(
    files: &Arc<dyn Files>,
    ranges: Vec<Entry>,
    device: Option<&dyn Device>,
    threads: usize,
    mut arrived: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let (Steps { list, steps }, next) = (Steps::new(ranges, STEP_BYTES), AtomicUsize::new(0));
    let (sender, results) = crossbeam_channel::unbounded();
    let threads = threads.min(MOST_THREADS).min(steps.len()) as u64;
    let pin =
        |device| PinnedMemory::new(device, Length(threads * STEP_BYTES)).map(|it| (it, device));
    let staging = device.map(pin).transpose()?;
    let prefetcher = Prefetcher::new(files);
    let work = |number: u64, results: &crossbeam_channel::Sender<Result<u64>>| {
        let mut read = files.reader();
        while let Some(step) = steps.get(next.fetch_add(1, Relaxed)) {
            let step = &list[step.clone()];
            if let Some(prefetcher) = &prefetcher {
                prefetcher.fetch(step);
            }
            // SAFETY: the caller's promise. This part of the pinned memory is this thread's alone, and each
            // copy from it has ended when it returns.
            unsafe {
                match &staging {
                    Some((pinned, device)) => {
                        let start = pinned.pointer(number * STEP_BYTES, STEP_BYTES);
                        copy(
                            step,
                            &mut read,
                            slice::from_raw_parts_mut(start, STEP_BYTES as usize),
                            *device,
                        )
                    }
                    None => step.iter().try_for_each(|&[offset, bytes, place, _]| {
                        read(offset, slice::from_raw_parts_mut(place as _, bytes as usize))
                    }),
                }
            }?;
            let _ = results.send(Ok(bytes_of(step)));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let started = (0..threads).map(|number| {
            let (own, thread) = (sender.clone(), thread::Builder::new().name("nvm-load".into()));
            thread
                .spawn_scoped(scope, move || {
                    work(number, &own).map_err(|error| drop(own.send(Err(error))))
                })
                .map(drop)
        });
        // With fewer threads it is only slower.
        let started = started.reduce(std::io::Result::or).unwrap_or(Ok(()));
        drop(sender);
        let mut follow = || loop {
            match results.recv_timeout(INTERRUPT_INTERVAL) {
                Ok(bytes) => arrived(bytes?)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            wait::check_interrupt()?;
        };
        let result = started
            .map_err(|cause| Error::os("cannot start a thread", cause))
            .and_then(|()| follow());
        // After a failure, each thread ends with its step.
        next.store(steps.len(), Relaxed);
        result
    })
}
