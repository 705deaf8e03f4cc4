//! What we need from a GPU, so that the host build can stand in for one.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::Program;
use crate::{
    Result,
    dma::{Capacity, Guard, HostMemory},
    error,
};

/// What a device is and can do.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Its CUDA index. The host build has none.
    pub index: Option<u32>,
    /// Its name.
    pub name: String,
    /// Its PCI address.
    pub pci_address: Option<String>,
    /// The most threads that can run at once.
    pub resident_threads: u32,
    /// Whether another device may be given its memory (GPUDirect RDMA).
    pub peer_dma: bool,
    /// Whether a running kernel sees another device's writes in order.
    pub orders_peer_writes: bool,
    /// Whether it drives a display, and so ends any kernel that runs for a few seconds.
    pub watchdog: bool,
    /// Whether its clock is a seeded scheduler's, which has nothing to do with the time.
    pub simulated_time: bool,
}

impl DeviceInfo {
    /// Whether this is the host build, whose memory the CPU can address.
    pub fn is_host(&self) -> bool {
        self.index.is_none()
    }

    /// An error if no drive may be given its memory.
    pub(super) fn check_peer_dma(&self) -> Result<()> {
        if self.peer_dma {
            Ok(())
        } else {
            Err(error!(Unsupported, "{} has no GPUDirect RDMA", self.name))
        }
    }
}

/// Memory that a device can address until this is dropped.
pub struct Shared {
    /// The device's address of it.
    pub address: u64,
    /// Frees or unregisters it.
    pub guard: Guard,
}

/// The threads of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The number of blocks.
    pub blocks: u32,
    /// Threads in each: a multiple of 32.
    pub block_threads: u32,
    /// Whether it runs beside later launches, with all its threads at once. Such a grid goes on a
    /// [`Device::resident_stream`].
    pub resident: bool,
}

impl Grid {
    /// At least `threads` threads. The kernel must send the surplus home.
    pub fn covering(threads: u32) -> Self {
        // Small blocks spread a small grid over more multiprocessors.
        let block_threads = if threads <= 4096 { 32 } else { 128 };
        Self { blocks: threads.div_ceil(block_threads), block_threads, resident: false }
    }
}

/// One of a caller's CUDA streams, by its handle. The host build has none, and ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamHandle(pub usize);

/// A kernel that has been started. Dropping it waits for the kernel.
pub trait Launch: Send {
    /// How long it ran, once it has ended.
    fn poll(&mut self) -> Result<Option<Duration>>;

    /// Waits for it to end.
    fn wait(&mut self) -> Result<Duration> {
        let start = Instant::now();
        loop {
            if let Some(elapsed) = self.poll()? {
                return Ok(elapsed);
            }
            pause(start);
        }
    }

    /// Makes all later work on `stream` wait for it.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn precede(&mut self, _stream: StreamHandle) -> Result<()> {
        self.wait().map(drop)
    }
}

/// No work at all.
pub struct Idle;

impl Launch for Idle {
    fn poll(&mut self) -> Result<Option<Duration>> {
        Ok(Some(Duration::ZERO))
    }
}

/// Sleeps between two looks at something that has been running since `start`.
pub(super) fn pause(start: Instant) {
    thread::sleep((start.elapsed() / 16).min(Duration::from_millis(5)));
}

/// A loaded kernel.
pub trait Function: Send + Sync {
    /// Starts it with `params` as its one parameter.
    ///
    /// # Safety
    /// `params` must be the structure that the kernel takes, and all memory that it names must stay
    /// allocated until the launch has ended.
    unsafe fn launch(&self, grid: Grid, params: &[u8]) -> Result<Box<dyn Launch>>;

    /// The same on a caller's stream. The launch is not timed.
    ///
    /// # Safety
    /// As for `launch`, and `stream` must be a live stream.
    unsafe fn enqueue(
        &self,
        _stream: StreamHandle,
        grid: Grid,
        params: &[u8],
    ) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(grid, params) }
    }

    /// Registers a thread, where that means something.
    fn registers(&self) -> Option<u32>;
}

/// A GPU, or the host build. Copies and fills have ended when they return.
pub trait Device: Send + Sync {
    /// What it is.
    fn info(&self) -> &DeviceInfo;

    /// How many bytes it could still allocate.
    fn free_memory(&self) -> Result<u64>;

    /// Allocates its own memory, with any contents. [`DeviceMemory`](super::DeviceMemory) is the
    /// only caller.
    fn allocate(&self, capacity: Capacity) -> Result<Shared>;

    /// Lets it address host memory.
    fn share(&self, memory: &Arc<HostMemory>) -> Result<Shared>;

    /// Lets it address another device's registers.
    fn share_registers(&self, registers: &Arc<HostMemory>) -> Result<Shared>;

    /// Copies to it. This works while a kernel runs.
    ///
    /// # Safety
    /// The range must be inside an allocation of this device.
    unsafe fn upload(&self, address: u64, from: &[u8]) -> Result<()>;

    /// Copies from it. This works while a kernel runs.
    ///
    /// # Safety
    /// As for `upload`.
    unsafe fn download(&self, address: u64, to: &mut [u8]) -> Result<()>;

    /// Sets its memory to `byte`.
    ///
    /// # Safety
    /// As for `upload`.
    unsafe fn fill(&self, address: u64, length: u64, byte: u8) -> Result<()>;

    /// Compiles and loads a program, with these macros defined.
    fn load(&self, program: &Program, defines: &[&str]) -> Result<Box<dyn Function>>;

    /// A stream for one resident kernel, behind which no other work waits, until the guard is dropped.
    fn resident_stream(&self) -> Result<(StreamHandle, Guard)> {
        Ok((StreamHandle::default(), Box::new(())))
    }

    /// An error unless kernels that use a drive may be put on a caller's stream.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn check_stream(&self, _stream: StreamHandle) -> Result<()> {
        Ok(())
    }

    /// All that a caller has put on `stream` so far, as one launch that is not timed.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn mark(&self, _stream: StreamHandle) -> Result<Box<dyn Launch>> {
        Ok(Box::new(Idle))
    }
}
