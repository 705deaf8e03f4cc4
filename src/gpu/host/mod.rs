//! The host build: the same kernels on CPU threads, each lane a coroutine and each warp 32 of them.
//! It tests the algorithm where there is no GPU. Its speed means nothing.

mod bar;
mod lane;
mod registry;
mod schedule;
mod trace;
mod warp;

use std::{
    env,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use self::{
    bar::Bar,
    schedule::{RESIDENT_WARPS, Work},
    trace::Observer,
};
pub use self::{schedule::Replay, trace::Event};
use super::{Device, DeviceInfo, Function, Grid, Launch, Program, Shared};
use crate::{
    Error, Result,
    dma::{Capacity, HostMemory, Length},
    error,
    spec::PAGE,
    system,
};

const DOORBELL_FAULT: &str = "NVM_TEST_GPU_DOORBELLS";

/// When a display's watchdog ends a kernel, where the host build plays a GPU that has one.
const WATCHDOG: Duration = Duration::from_secs(3);

/// Which lane runs next.
#[derive(Clone)]
enum Scheduler {
    InTurn,
    Observed(Arc<Observer>),
    Seeded(Arc<Replay>),
}

/// CPU threads that play a GPU.
pub struct HostDevice {
    info: DeviceInfo,
    threads: usize,
    scheduler: Scheduler,
    /// Where its memory is, if not in the host's.
    bar: Result<Option<Bar>>,
}

impl HostDevice {
    /// Uses half of the CPUs, and leaves the rest to the controller.
    pub fn open() -> Arc<dyn Device> {
        Self::with_threads(system::available_cpus() / 2)
    }

    /// Uses this many threads.
    pub fn with_threads(threads: usize) -> Arc<dyn Device> {
        Self::build(threads.max(1), Scheduler::InTurn)
    }

    /// Uses one thread, which switches lanes at random and so can be replayed.
    pub fn seeded(replay: Replay) -> Arc<dyn Device> {
        Self::build(1, Scheduler::Seeded(Arc::new(replay)))
    }

    /// Tells `observer` all that kernels do to memory, and whether it was the resident one.
    pub fn observed(observer: impl FnMut(bool, &[Event]) + Send + 'static) -> Arc<dyn Device> {
        Self::build(1, Scheduler::Observed(Arc::new(Observer::new(Box::new(observer)))))
    }

    fn build(threads: usize, scheduler: Scheduler) -> Arc<dyn Device> {
        let bar = Bar::from_environment();
        let holder = bar.as_ref().ok().and_then(Option::as_ref);
        let info = DeviceInfo {
            index: None,
            name: "host build (CPU threads, no GPU)".into(),
            pci_address: holder.map(|bar| bar.device.address().to_string()),
            resident_threads: (threads * RESIDENT_WARPS * 32) as u32,
            peer_dma: true,
            orders_peer_writes: true,
            watchdog: false,
            simulated_time: matches!(scheduler, Scheduler::Seeded(_)),
        }
        .pretending();
        Arc::new(Self { info, threads, scheduler, bar })
    }
}

impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(system::available_memory())
    }

    fn allocate(&self, capacity: Capacity) -> Result<Shared> {
        if let Some(bar) = self.bar.as_ref().map_err(Clone::clone)? {
            return self.share(&Arc::new(bar.allocate(capacity)?));
        }
        system::check_memory(capacity)?;
        self.share(&Arc::new(HostMemory::anonymous(capacity)?))
    }

    fn share(&self, memory: &Arc<HostMemory>) -> Result<Shared> {
        Ok(Shared { address: memory.address(), guard: Box::new(memory.clone()) })
    }

    /// For tests, it can play a GPU that may not write registers, or whose writes are dropped.
    fn share_registers(&self, registers: &Arc<HostMemory>) -> Result<Shared> {
        match env::var(DOORBELL_FAULT).as_deref() {
            Ok("refused") => {
                Err(error!(Unsupported, "the GPU may not write the drive's doorbells")
                    .with_help(format!("unset {DOORBELL_FAULT}")))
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

    /// The kernel was compiled with the library, for every path, so `defines` have no part.
    fn load(&self, program: &Program, _: &[&str]) -> Result<Box<dyn Function>> {
        Ok(Box::new(HostFunction {
            name: program.entry,
            entry: registry::find(program.entry)?,
            threads: self.threads,
            scheduler: self.scheduler.clone(),
            watchdog: self.info.watchdog,
        }))
    }
}

struct HostFunction {
    name: &'static str,
    entry: registry::Entry,
    threads: usize,
    scheduler: Scheduler,
    watchdog: bool,
}

impl Function for HostFunction {
    unsafe fn launch(&self, grid: Grid, params: &[u8]) -> Result<Box<dyn Launch>> {
        let work = Arc::new(Work::new(self.entry, grid, params));
        let threads = if grid.resident { 1 } else { self.threads.min(work.warps as usize) };
        let share = (work.warps as usize).div_ceil(threads.max(1));
        let resident = if grid.resident { share } else { share.min(RESIDENT_WARPS) };
        let (entry, watchdog) = (self.name, self.watchdog);
        let mut launch = HostLaunch { threads: Vec::new(), span: None, entry, watchdog };
        if let Scheduler::Observed(observer) = &self.scheduler {
            observer.lock()(grid.resident, &[Event::Launch]);
        }
        for _ in 0..threads {
            let (work, scheduler) = (work.clone(), self.scheduler.clone());
            let run = move || {
                let result = match scheduler {
                    Scheduler::InTurn => schedule::run(&work, resident, None),
                    Scheduler::Observed(observer) => {
                        schedule::run(&work, resident, Some(&observer))
                    }
                    Scheduler::Seeded(replay) => replay.run(&work, resident),
                };
                result.inspect_err(|_| work.failed.store(true, Relaxed))
            };
            match thread::Builder::new().name("nvm-host-gpu".into()).spawn(run) {
                Ok(thread) => launch.threads.push(thread),
                // Those that did start take all the warps between them.
                Err(_) if !launch.threads.is_empty() => break,
                Err(cause) => {
                    return Err(Error::os("cannot start a thread of the host build", cause));
                }
            }
        }
        Ok(Box::new(launch))
    }

    fn registers(&self) -> Option<u32> {
        None
    }
}

struct HostLaunch {
    /// Each returns when it started and ended.
    threads: Vec<JoinHandle<Result<(Instant, Instant)>>>,
    span: Option<(Instant, Instant)>,
    entry: &'static str,
    watchdog: bool,
}

impl Launch for HostLaunch {
    fn poll(&mut self) -> Result<Option<Duration>> {
        if !self.threads.iter().all(JoinHandle::is_finished) {
            return Ok(None);
        }
        while let Some(thread) = self.threads.pop() {
            let result = thread.join().unwrap_or_else(|_| Err(error!(Gpu, "a thread panicked")));
            let (start, end) = result.map_err(|error| error.context(self.entry))?;
            self.span =
                Some(self.span.map_or((start, end), |span| (span.0.min(start), span.1.max(end))));
        }
        let elapsed = self.span.map_or(Duration::ZERO, |(start, end)| end - start);
        if self.watchdog && elapsed > WATCHDOG {
            return Err(error!(Gpu, "{} ran for longer than the watchdog allows", self.entry));
        }
        Ok(Some(elapsed))
    }
}

impl Drop for HostLaunch {
    fn drop(&mut self) {
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
