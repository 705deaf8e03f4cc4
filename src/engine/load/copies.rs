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
    cuda::{Device, Launch, Stream},
    engine::{memory::Output, open_drive::OpenDrive, staging::Staging},
    file::{self, BulkReader, BulkSource, FileSet, FileSpace, Reads, Run},
    nvme::dma::{Guard, Length},
    wait,
};

/// What a thread reads and then copies. Each copy to a GPU has a fixed cost, so smaller steps are slower. Larger
/// steps need more pinned memory, and are faster only on a host whose CPUs can fill the link.
const STEP_BYTES: u64 = 2 << 20;
/// A thread reads into one of its buffers while the GPU copies from the other.
const BUFFERS: u64 = 2;
/// A second stream fills the gaps between the first one's copies.
const STREAMS: usize = 2;
/// More threads would only wait for the link, or for host memory.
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
    /// There are none if the output is in host memory.
    streams: Option<Streams>,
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

    /// Copies `pieces` from `buffer` to their places, as the thread `number`. Copies to a GPU have only started
    /// when this returns, and the result stands for them.
    ///
    /// # Safety
    /// The places must be writable, and `buffer` unchanged, until the copies have ended. After an error, that is
    /// when [`Route::finish`] has returned.
    unsafe fn deliver(
        &self,
        number: u64,
        pieces: &[&Piece],
        mut buffer: &[u8],
    ) -> Result<Option<Box<dyn Launch>>> {
        let gpu = self.streams.as_ref().map(|streams| (&streams.device, streams.of_thread(number)));
        // A copy may not span two allocations, even if one follows the other.
        for piece in pieces {
            let (place, data) = (self.place_of(piece), buffer.split_off(..piece.length() as usize));
            let data = data.expect("`read` has checked the length");
            // SAFETY: the caller's promise, and the stream is leased.
            unsafe {
                match gpu {
                    Some((device, stream)) => device.start_upload(stream, place, data)?,
                    None => ptr::copy_nonoverlapping(data.as_ptr(), place as *mut u8, data.len()),
                }
            }
        }
        // SAFETY: the stream is leased.
        gpu.map(|(device, stream)| unsafe { device.mark(stream) }).transpose()
    }

    /// Waits for all copies that have started.
    fn finish(&self) -> Result<()> {
        let Some(Streams { device, leases }) = &self.streams else { return Ok(()) };
        // SAFETY: the streams are leased.
        let marks =
            Vec::from_iter(leases.iter().map(|(stream, _)| unsafe { device.mark(*stream) }));
        marks.into_iter().try_for_each(|mark| mark?.wait().map(drop))
    }
}

/// The streams of a load's copies to a GPU. They are leased until this is dropped.
struct Streams {
    device: Arc<dyn Device>,
    leases: Vec<(Stream, Guard)>,
}

impl Streams {
    fn lease(device: &Arc<dyn Device>, steps: usize) -> Result<Self> {
        let leases =
            (0..STREAMS.min(steps)).map(|_| device.lease_stream()).collect::<Result<_>>()?;
        Ok(Self { device: device.clone(), leases })
    }

    fn of_thread(&self, number: u64) -> Stream {
        self.leases[number as usize % self.leases.len()].0
    }
}

/// One step's room in the staging memory.
struct Buffer<'a> {
    bytes: &'a mut [u8],
    /// The GPU's last copies from it.
    copies: Option<Box<dyn Launch>>,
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
    /// The buffers of all threads.
    staging: Staging,
    /// Whether the caller is still waiting. A write of its memory starts only under this lock, and while that is so.
    is_wanted: RwLock<bool>,
}

impl Load {
    /// Reads `piece` straight to its place in host memory, and returns whether it could. A read that could
    /// get stuck must go through a buffer instead, since the caller may give up on it.
    fn read_to_host(&self, piece: &Piece, reader: &mut BulkReader) -> bool {
        let Route { steps, streams, .. } = &self.route;
        if streams.is_some() || steps.run_bytes(piece) < SHORTEST_CALL {
            return false;
        }
        steps.runs(piece, self.route.place_of(piece)).all(|run| {
            let Some(cached) = reader.prefetch(run.range()) else { return false };
            let is_wanted = self.is_wanted.read();
            // SAFETY: the caller of `load` vouches for the place, and is still waiting.
            *is_wanted && cached.read_now(unsafe { memory_of(&run) })
        })
    }

    /// Moves `step` to its places, through `buffer` if need be, as the thread `number`.
    fn copy(
        &self,
        number: u64,
        step: &[Piece],
        reader: &mut BulkReader,
        buffer: &mut Buffer,
    ) -> Result<()> {
        let staged = Vec::from_iter(step.iter().filter(|piece| !self.read_to_host(piece, reader)));
        if let Some(mut copies) = buffer.copies.take() {
            copies.wait()?;
        }
        self.route.read(&staged, Some(reader), buffer.bytes)?;
        let is_wanted = self.is_wanted.read();
        if *is_wanted {
            // SAFETY: the caller of `load` vouches for the places, is still waiting, and then finishes the
            // route. The buffer's next step waits for the copies. After an error, the load has failed.
            buffer.copies = unsafe { self.route.deliver(number, &staged, buffer.bytes) }?;
        }
        Ok(())
    }

    /// Takes steps until none is left, as the thread `number`. `results` gets the bytes of each.
    fn work(&self, number: u64, results: &Sender<Result<u64>>) {
        let (mut reader, room) = (self.source.reader(), BUFFERS * STEP_BYTES);
        let start = self.staging.memory.pointer(number * room, room);
        // SAFETY: this part of the memory is this thread's alone, but for the copies that it starts.
        let (one, other) = unsafe { slice::from_raw_parts_mut(start, room as usize) }
            .split_at_mut(STEP_BYTES as usize);
        let mut buffers = [one, other].map(|bytes| Buffer { bytes, copies: None });
        while let Some(step) = self.route.steps.steps.get(self.next_step.fetch_add(1, Relaxed)) {
            let copied = self.copy(number, step, &mut reader, &mut buffers[0]);
            if buffers[0].copies.is_some() {
                buffers.swap(0, 1);
            }
            // A caller that has given up wants no result.
            let _ = results.send(copied.map(|()| bytes_of(step)));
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
    let steps = Steps::new(arrays, STEP_BYTES);
    let count = steps.steps.len();
    let route = Route {
        steps,
        space: drive.storage().files().expect("the drive is files").clone(),
        timeout,
        address: out.address,
        streams: device.map(|device| Streams::lease(device, count)).transpose()?,
    };
    if let [step] = &route.steps.steps[..]
        && bytes_of(step) <= SMALL_LOAD
    {
        let (pieces, mut buffer) = (Vec::from_iter(step), vec![0; bytes_of(step) as usize]);
        route.read(&pieces, None, &mut buffer)?;
        // SAFETY: the caller's promise, and the buffer outlives the route's finish.
        let started = unsafe { route.deliver(0, &pieces, &buffer) };
        return started.and(route.finish()).and_then(|_| arrived(bytes_of(step)));
    }
    let threads = threads.min(MOST_THREADS).min(count) as u64;
    let load = Arc::new(Load {
        route,
        source: BulkSource::new(files.clone()),
        next_step: AtomicUsize::new(0),
        staging: drive.staging.take(device, Length(threads * BUFFERS * STEP_BYTES))?,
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
    let loaded = loaded.and(load.route.finish());
    if loaded.is_ok() {
        // Each thread has ended its last step, and only has to let go.
        let _ = results.recv();
    }
    if let Some(Load { staging, .. }) = Arc::into_inner(load) {
        drive.staging.give_back(staging);
    }
    loaded
}
