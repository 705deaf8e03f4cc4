//! The simulator as a device.

use std::{
    env,
    ops::Range,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{
            AtomicU32, AtomicU64,
            Ordering::{Acquire, Relaxed},
        },
    },
    thread,
    time::Duration,
};

use nvm_gpu::{
    Result, error,
    internals::{
        cuda::{Device, DeviceInfo, Function, Grid, Launch, Program, Shared, Stream, Watch},
        dma::{Capacity, Guard, HostMemory, Length},
        spec::PAGE,
        system,
        wait::Backoff,
    },
};

use super::{
    Event, Replay,
    bar::Bar,
    graph::{self, ReplayMark},
    lane::Entry,
    registry,
    schedule::{self, RESIDENT_WARPS},
    snapshot::Snapshot,
    stream::{self, Streams},
    trace::Observer,
    warp::Job,
};
use crate::overrides;

/// Numbers contexts and leased streams, downwards so that they meet none of CUDA's or a caller's.
static IDS: AtomicU64 = AtomicU64::new(u64::MAX);

const DOORBELL_FAULT: &str = "NVM_TEST_GPU_DOORBELLS";

/// When a display's watchdog ends a kernel, where the CPU simulator plays a GPU that has one.
const WATCHDOG: Duration = Duration::from_secs(3);

/// Which lane runs next.
#[derive(Clone)]
enum Scheduler {
    InTurn,
    Observed(Arc<Observer>),
    Seeded(Arc<Replay>),
}

/// CPU threads that play a GPU.
pub struct Simulator {
    info: DeviceInfo,
    threads: usize,
    scheduler: Scheduler,
    streams: Streams,
    /// Where its memory is, if not in the host's.
    bar: Result<Option<Bar>>,
}

impl Simulator {
    /// Uses half of the CPUs, and leaves the rest to the controller.
    pub fn open() -> Arc<dyn Device> {
        Self::with_threads(system::available_cpus() / 2)
    }

    /// Uses this many threads.
    pub fn with_threads(threads: usize) -> Arc<dyn Device> {
        Arc::new(Self::new(threads.max(1), Scheduler::InTurn))
    }

    /// Uses one thread, which switches lanes at random and so can be replayed.
    pub fn seeded(replay: Replay) -> Arc<dyn Device> {
        Arc::new(Self::new(1, Scheduler::Seeded(Arc::new(replay))))
    }

    /// Is what `change` makes of it, and tells `observer` all that kernels do to memory, and whether it
    /// was the resident one.
    pub fn observed(
        change: impl FnOnce(&mut DeviceInfo),
        observer: impl FnMut(bool, &[Event]) + Send + 'static,
    ) -> Arc<dyn Device> {
        Self::changed(Scheduler::Observed(Arc::new(Observer::new(Box::new(observer)))), change)
    }

    /// Uses one thread, and is what `change` makes of it.
    pub fn lesser(change: impl FnOnce(&mut DeviceInfo)) -> Arc<dyn Device> {
        Self::changed(Scheduler::InTurn, change)
    }

    fn changed(scheduler: Scheduler, change: impl FnOnce(&mut DeviceInfo)) -> Arc<dyn Device> {
        let mut simulator = Self::new(1, scheduler);
        change(&mut simulator.info);
        Arc::new(simulator)
    }

    fn new(threads: usize, scheduler: Scheduler) -> Self {
        let bar = Bar::from_environment();
        let holder = bar.as_ref().ok().and_then(Option::as_ref);
        let mut info = DeviceInfo {
            index: None,
            context: IDS.fetch_sub(1, Relaxed),
            name: "CPU simulator (no GPU)".into(),
            pci_address: holder.map(|bar| bar.device.address().to_string()),
            resident_threads: (threads * RESIDENT_WARPS * 32) as u32,
            peer_dma: true,
            orders_peer_writes: true,
            registers_host_memory: true,
            registers_read_only: true,
            pageable_access: false,
            uses_host_page_tables: false,
            watchdog: false,
            simulated_time: matches!(scheduler, Scheduler::Seeded(_)),
        };
        overrides::apply(&mut info);
        Self { info, threads, scheduler, streams: Streams::default(), bar }
    }
}

impl Device for Simulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(system::available_memory())
    }

    fn allocate(&self, capacity: Capacity) -> Result<Shared> {
        let own =
            |memory: HostMemory| Shared { address: memory.address(), guard: Box::new(memory) };
        if let Some(bar) = self.bar.as_ref().map_err(Clone::clone)? {
            return Ok(own(bar.allocate(capacity)?));
        }
        system::check_memory(capacity)?;
        HostMemory::anonymous(capacity).map(own)
    }

    fn export(&self, address: u64, capacity: Capacity) -> Result<OwnedFd> {
        match &self.bar {
            Ok(Some(bar)) => bar.export(address, capacity),
            _ => Err(error!(Unsupported, "the simulator's memory is the host's")),
        }
    }

    fn allocate_host(&self, capacity: Capacity) -> Result<(HostMemory, u64)> {
        let memory = HostMemory::anonymous(capacity)?;
        let address = memory.address();
        Ok((memory, address))
    }

    fn share(&self, memory: &Arc<HostMemory>) -> Result<Shared> {
        self.info.check_registration()?;
        Ok(Shared { address: memory.address(), guard: Box::new(memory.clone()) })
    }

    fn pin_in_place(&self, memory: &Arc<HostMemory>, range: Range<u64>) -> Result<Guard> {
        // A test may set an override long after the process's one simulator was made.
        let mut info = self.info.clone();
        overrides::apply(&mut info);
        info.check_pins()?;
        if overrides::is("stale") {
            return Ok(Box::new(Snapshot::over(memory, range)));
        }
        Ok(Box::new(memory.clone()))
    }

    /// For tests, it can play a GPU that may not write registers, or whose writes are dropped; or it
    /// can show that nobody asks.
    fn share_registers(&self, registers: &Arc<HostMemory>) -> Result<Shared> {
        match env::var(DOORBELL_FAULT).as_deref() {
            Ok("refused") => {
                Err(error!(Unsupported, "the GPU may not write the drive's doorbells")
                    .with_help(format!("unset {DOORBELL_FAULT}")))
            }
            Ok("forbidden") => {
                panic!("the GPU was given registers, with {DOORBELL_FAULT}=forbidden")
            }
            Ok("lost") => {
                let elsewhere = HostMemory::anonymous(Length(registers.bytes()).padded(PAGE)?)?;
                self.share(&Arc::new(elsewhere))
            }
            _ => self.share(registers),
        }
    }

    unsafe fn upload(&self, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and no slice of device memory exists.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn download(&self, address: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: as in `upload`.
        unsafe { (address as *const u8).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    unsafe fn fill(&self, address: u64, length: u64, byte: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { (address as *mut u8).write_bytes(byte, length as usize) };
        Ok(())
    }

    /// The kernel was compiled ahead of time, for every path, so `defines` have no part.
    fn load(&self, program: &Program, _: &[&str]) -> Result<Box<dyn Function>> {
        Ok(Box::new(SimFunction {
            name: program.entry,
            entry: registry::find(program.entry)?,
            threads: self.threads,
            scheduler: self.scheduler.clone(),
            streams: self.streams.clone(),
            watchdog: self.info.watchdog,
        }))
    }

    fn lease_stream(&self) -> Result<(Stream, Guard)> {
        Ok((Stream(IDS.fetch_sub(1, Relaxed) as usize), Box::new(())))
    }

    unsafe fn check_stream(&self, stream: Stream) -> Result<bool> {
        Ok(graph::is_capturing(stream))
    }

    unsafe fn keep_with_graph(&self, stream: Stream, owner: Guard) -> Result<u64> {
        graph::keep(stream, owner);
        // Each capture has a stream of its own, whose handle is never used again.
        Ok(stream.0 as u64)
    }

    unsafe fn mark_replays(&self, stream: Stream) -> Result<Box<dyn Launch>> {
        let (streams, mark) = (self.streams.clone(), ReplayMark::default());
        let own = mark.clone();
        graph::add_node(stream, Box::new(move || Ok(own.replace(Box::new(streams.mark(stream))))));
        Ok(Box::new(mark))
    }

    unsafe fn wait_for_zero(&self, stream: Stream, address: u64) -> Result<Box<dyn Launch>> {
        let wait = move || {
            // SAFETY: the caller keeps the word for as long as the wait may run.
            let word = unsafe { AtomicU32::from_ptr(address as *mut u32) };
            Backoff::SLEEP.until(Duration::MAX, || word.load(Acquire) == 0);
            Ok(Duration::ZERO)
        };
        let streams = self.streams.clone();
        let start = move || Ok(Box::new(streams.launch(stream, false, wait)?) as Box<dyn Launch>);
        if !graph::is_capturing(stream) {
            return start();
        }
        graph::add_node(stream, Box::new(start));
        Ok(Box::new(ReplayMark::default()))
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.mark_all().wait().map(drop)
    }

    unsafe fn mark(&self, stream: Stream) -> Result<Box<dyn Launch>> {
        assert!(!graph::is_capturing(stream), "CUDA cannot poll an event of a captured stream");
        Ok(Box::new(self.streams.mark(stream)))
    }
}

#[derive(Clone)]
struct SimFunction {
    name: &'static str,
    entry: Entry,
    threads: usize,
    scheduler: Scheduler,
    streams: Streams,
    watchdog: bool,
}

impl SimFunction {
    fn start(
        &self,
        stream: Stream,
        grid: Grid,
        params: &[u8],
        watch: Watch,
    ) -> Result<Box<dyn Launch>> {
        let (function, job) = (self.clone(), Job::new(self.entry, grid, params));
        Ok(Box::new(self.streams.launch(stream, watch == Watch::Time, move || function.run(&job))?))
    }

    /// Runs a grid to its end, and returns how long that took.
    fn run(&self, job: &Job) -> Result<Duration> {
        let threads = if job.is_resident { 1 } else { self.threads.min(job.warps as usize) };
        let share = (job.warps as usize).div_ceil(threads.max(1));
        // A block's warps must all be under way to meet at a barrier.
        let most = RESIDENT_WARPS.max(job.blocks.threads as usize / 32);
        let resident = if job.is_resident { share } else { share.min(most) };
        if let Scheduler::Observed(observer) = &self.scheduler {
            observer.lock()(
                job.is_resident,
                &[Event::Launch { block_threads: job.blocks.threads }],
            );
        }
        let run = || {
            let result = match &self.scheduler {
                Scheduler::InTurn => schedule::run(job, resident, None),
                Scheduler::Observed(observer) => schedule::run(job, resident, Some(observer)),
                Scheduler::Seeded(replay) => replay.run(job, resident),
            };
            result.inspect_err(|_| job.failed.store(true, Relaxed))
        };
        let spans = thread::scope(|scope| {
            // If some threads cannot start, the others take all the warps between them.
            let start = |_| stream::spawn(|builder| builder.spawn_scoped(scope, run));
            let started: Vec<_> = (0..threads).map(start).collect();
            let some = started.iter().any(Result::is_ok);
            let started = started.into_iter().filter(|thread| thread.is_ok() || !some);
            let spans: Vec<_> = started.map(|thread| stream::join(thread?)).collect();
            spans.into_iter().collect::<Result<Vec<_>>>()
        });
        let spans = spans.map_err(|error| error.context(self.name))?.into_iter();
        let whole = spans.reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)));
        let elapsed = whole.map_or(Duration::ZERO, |(start, end)| end - start);
        if self.watchdog && elapsed > WATCHDOG {
            return Err(error!(Gpu, "{} ran for longer than the watchdog allows", self.name));
        }
        Ok(elapsed)
    }
}

impl Function for SimFunction {
    unsafe fn launch(
        &self,
        stream: Stream,
        grid: Grid,
        params: &[u8],
        watch: Watch,
    ) -> Result<Box<dyn Launch>> {
        if !graph::is_capturing(stream) {
            return self.start(stream, grid, params, watch);
        }
        let (function, params) = (self.clone(), params.to_vec());
        graph::add_node(stream, Box::new(move || function.start(stream, grid, &params, watch)));
        Ok(Box::new(ReplayMark::default()))
    }

    fn most_block_threads(&self) -> u32 {
        RESIDENT_WARPS as u32 * 32
    }

    fn registers(&self) -> Option<u32> {
        None
    }
}
