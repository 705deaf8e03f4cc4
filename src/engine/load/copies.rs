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

use super::{
    arrays::Array,
    steps::{Piece, Steps, bytes_of},
};
use crate::{
    Error, Result,
    cuda::Device,
    engine::{memory::Output, open_drive::OpenDrive, staging::Staging},
    file::{self, BulkReader, BulkSource, FileSet, FileSpace, Reads, Run},
    nvme::dma::Length,
    wait,
};

/// What a thread reads and then copies. It fits a core's own cache.
const STEP_BYTES: u64 = 2 << 20;
/// More only wait for the link.
const MOST_THREADS: usize = 16;
/// A load of no more than this is over before threads have started.
const SMALL_LOAD: u64 = 1 << 20;
/// A shorter run is not worth a read call of its own, and is read as a gather's rows are.
const SHORTEST_CALL: u64 = 4096;
/// Short runs are read this many at a time.
const SHORT_RUNS: usize = 1024;

/// Where a load's bytes come from and go to.
struct Route {
    steps: Steps,
    space: Arc<FileSpace>,
    timeout: Duration,
    /// The output's address.
    address: u64,
    device: Option<Arc<dyn Device>>,
}

impl Route {
    fn place_of(&self, piece: &Piece) -> u64 {
        self.address.wrapping_add(self.steps.place_of(piece))
    }

    /// Reads `pieces` into `buffer`, one after another. Without a `reader`, all runs count as short.
    fn read(
        &self,
        pieces: &[&Piece],
        mut reader: Option<&mut BulkReader>,
        buffer: &mut [u8],
    ) -> Result<()> {
        assert!(pieces.iter().map(|piece| piece.length()).sum::<u64>() <= buffer.len() as u64);
        let (mut reads, mut short) = (Reads::new(&self.space, self.timeout), Vec::new());
        let mut next = buffer.as_mut_ptr() as u64;
        for piece in pieces {
            let is_long = self.steps.run_bytes(piece) >= SHORTEST_CALL;
            for run in self.steps.runs(piece, next) {
                // SAFETY: the runs are parts of the buffer that do not overlap, and it outlives `reads`.
                unsafe {
                    match reader.as_mut().filter(|_| is_long) {
                        Some(reader) => reader.read(run.offset, memory_of(&run))?,
                        None => short.push(run),
                    }
                    if short.len() == SHORT_RUNS {
                        reads.add(&short)?;
                        short.clear();
                    }
                }
            }
            next += piece.length();
        }
        // SAFETY: as above.
        unsafe { reads.add(&short) }?;
        reads.finish().map(drop)
    }

    /// Copies `pieces` from `buffer` to their places. A copy may not span two allocations, even if one follows
    /// the other.
    ///
    /// # Safety
    /// The places must be writable.
    unsafe fn deliver(&self, pieces: &[&Piece], mut buffer: &[u8]) -> Result<()> {
        for piece in pieces {
            let (place, data) = (self.place_of(piece), buffer.split_off(..piece.length() as usize));
            let data = data.expect("`read` has checked the length");
            // SAFETY: the caller's promise.
            unsafe {
                match &self.device {
                    Some(device) => device.upload(place, data)?,
                    None => ptr::copy_nonoverlapping(data.as_ptr(), place as *mut u8, data.len()),
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// The run's memory must be writable, and nothing else may use it while the result lives.
unsafe fn memory_of<'a>(run: &Run) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(run.address as *mut u8, run.bytes as usize) }
}

/// What the threads of one load share. A thread that is stuck in the file system is left behind with it.
struct Load {
    route: Route,
    source: BulkSource,
    next_step: AtomicUsize,
    /// One step's room for each thread.
    staging: Staging,
    /// Whether the caller is still waiting. Its memory is written only under this lock, and while that is so.
    is_wanted: RwLock<bool>,
}

impl Load {
    /// Reads `piece` straight to its place in host memory, and returns whether it could. A read that could
    /// get stuck must go through a buffer instead, since the caller may give up on it.
    fn read_to_host(&self, piece: &Piece, reader: &mut BulkReader) -> bool {
        let Route { steps, device, .. } = &self.route;
        if device.is_some() || steps.run_bytes(piece) < SHORTEST_CALL {
            return false;
        }
        steps.runs(piece, self.route.place_of(piece)).all(|run| {
            let Some(cached) = reader.prefetch(run.range()) else { return false };
            let is_wanted = self.is_wanted.read();
            // SAFETY: the caller of `load` vouches for the place, and is still waiting.
            *is_wanted && cached.read_now(unsafe { memory_of(&run) })
        })
    }

    /// Moves `step` to its places, through `buffer` if need be.
    fn copy(&self, step: &[Piece], reader: &mut BulkReader, buffer: &mut [u8]) -> Result<()> {
        let staged = Vec::from_iter(step.iter().filter(|piece| !self.read_to_host(piece, reader)));
        self.route.read(&staged, Some(reader), buffer)?;
        let is_wanted = self.is_wanted.read();
        // SAFETY: the caller of `load` vouches for the places, and is still waiting.
        if *is_wanted { unsafe { self.route.deliver(&staged, buffer) } } else { Ok(()) }
    }

    /// Takes steps until none is left, as the thread `number`. `results` gets the bytes of each.
    fn work(&self, number: u64, results: &Sender<Result<u64>>) {
        let (mut reader, start) =
            (self.source.reader(), self.staging.memory.pointer(number * STEP_BYTES, STEP_BYTES));
        // SAFETY: this part of the memory is this thread's alone, and each copy from it has ended when it
        // returns.
        let buffer = unsafe { slice::from_raw_parts_mut(start, STEP_BYTES as usize) };
        while let Some(step) = self.route.steps.steps.get(self.next_step.fetch_add(1, Relaxed)) {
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

/// Reads `arrays` of `files`, which are those of `drive`. `arrived` gets the bytes of each step. It is an error
/// if no step ends within the drive's timeout.
///
/// # Safety
/// Each place must be memory of the output's GPU, or without one of the host, that nothing else is using.
pub unsafe fn load(
    drive: &OpenDrive,
    files: &Arc<FileSet>,
    arrays: Vec<Array>,
    out: &Output,
    threads: usize,
    mut arrived: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let (timeout, device) = (drive.storage().timeout(), out.gpu.as_ref().map(|(gpu, _)| &gpu.0));
    let route = Route {
        steps: Steps::new(arrays, STEP_BYTES),
        space: drive.storage().files().expect("the drive is files").clone(),
        timeout,
        address: out.address,
        device: device.cloned(),
    };
    if let [step] = &route.steps.steps[..]
        && bytes_of(step) <= SMALL_LOAD
    {
        let (pieces, mut buffer) = (Vec::from_iter(step), vec![0; bytes_of(step) as usize]);
        route.read(&pieces, None, &mut buffer)?;
        // SAFETY: the caller's promise.
        return unsafe { route.deliver(&pieces, &buffer) }.and_then(|()| arrived(bytes_of(step)));
    }
    let count = route.steps.steps.len();
    let threads = threads.min(MOST_THREADS).min(count) as u64;
    let load = Arc::new(Load {
        route,
        source: BulkSource::new(files.clone()),
        next_step: AtomicUsize::new(0),
        staging: drive.staging.take(device, Length(threads * STEP_BYTES))?,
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
    if let Some(Load { staging, .. }) = Arc::into_inner(load) {
        drive.staging.give_back(staging);
    }
    loaded
}
