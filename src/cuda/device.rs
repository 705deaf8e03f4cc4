//! What we need from a GPU, so that the CPU simulator can take the place of one.

use std::{ops::Range, os::fd::OwnedFd, sync::Arc, time::Duration};

use super::Program;
use crate::{
    Result, error,
    nvme::dma::{Capacity, Guard, HostMemory},
    wait::Backoff,
};

/// What a device is and can do.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Its CUDA index. The CPU simulator has none.
    pub index: Option<u32>,
    /// The id of its CUDA context, which no other context of this process ever has.
    pub context: u64,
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
    /// Whether it may be given host memory that it has not allocated. Confidential computing forbids that.
    pub registers_host_memory: bool,
    /// Whether that memory may be a read-only mapping, as a pinned file is.
    pub registers_read_only: bool,
    /// Whether it can address pageable memory.
    pub pageable_access: bool,
    /// Whether it does that through the host's own page tables.
    pub uses_host_page_tables: bool,
    /// Whether it drives a display, and so ends any kernel that runs for a few seconds.
    pub watchdog: bool,
    /// Whether its clock is a seeded scheduler's, which has nothing to do with the time.
    pub simulated_time: bool,
}

impl DeviceInfo {
    /// Whether this is the CPU simulator, whose memory the CPU can address.
    pub fn is_simulator(&self) -> bool {
        self.index.is_none()
    }

    /// Whole warps for `work` items, but no more than run at once.
    pub fn threads_for(&self, work: u64) -> u32 {
        work.min(self.resident_threads.into()).next_multiple_of(32) as u32
    }

    /// An error if it cannot read a file's pages in place.
    pub fn check_pins(&self) -> Result<()> {
        match (self.registers_host_memory, self.registers_read_only) {
            (true, true) => Ok(()),
            (true, false) => {
                Err(error!(Unsupported, "{} cannot register read-only memory", self.name))
            }
            (false, _) => self.check_registration(),
        }
    }

    /// An error if it can address only the host memory that it has allocated.
    pub fn check_registration(&self) -> Result<()> {
        if self.registers_host_memory {
            return Ok(());
        }
        Err(error!(Unsupported, "{} cannot register host memory", self.name))
    }

    /// An error if no drive may be given its memory.
    pub fn check_peer_dma(&self) -> Result<()> {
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
    /// Whether it runs beside later launches, with all its threads at once. Such a grid keeps a
    /// stream of [`Device::lease_stream`] to itself.
    pub resident: bool,
}

impl Grid {
    /// At least `threads` threads. The kernel's surplus threads must return at once.
    pub fn covering(threads: u32) -> Self {
        // Small blocks spread a small grid over more multiprocessors.
        let block_threads = if threads <= 4096 { 32 } else { 128 };
        Self { blocks: threads.div_ceil(block_threads), block_threads, resident: false }
    }

    /// At least `threads` threads, in up to `blocks` blocks that are as small as they can be.
    pub fn spread(threads: u32, blocks: u32) -> Self {
        let block_threads = threads.div_ceil(blocks).next_multiple_of(32);
        Self { blocks: threads.div_ceil(block_threads), block_threads, resident: false }
    }
}

/// A CUDA stream by its handle: a `CUstream` or `cudaStream_t`. Zero is the legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

/// Work that has been put on a stream. Dropping it waits for the work.
pub trait Launch: Send {
    /// How long it ran, once it has ended: zero unless it was timed.
    fn poll(&mut self) -> Result<Option<Duration>>;

    /// Waits for it to end.
    fn wait(&mut self) -> Result<Duration> {
        self.wait_with(Backoff::SLEEP)
    }

    /// Waits for the work to end, with `backoff` between the polls.
    fn wait_with(&mut self, backoff: Backoff) -> Result<Duration> {
        let ended = backoff.poll(Duration::MAX, || self.poll().transpose());
        ended.expect("the wait has no timeout")
    }

    /// Makes all later work on `stream` wait for it.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn precede(&mut self, stream: Stream) -> Result<()>;
}

/// What a [`Launch`] can tell of its kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    /// Perhaps nothing: it may say that the kernel has ended at once. A [`Device::mark`] must follow,
    /// unless the stream is being captured.
    Nothing,
    /// When it has ended.
    End,
    /// That, and how long it ran.
    Time,
}

/// A loaded kernel.
pub trait Function: Send + Sync {
    /// Puts it on `stream`, with `params` as its one parameter.
    ///
    /// # Safety
    /// `stream` must be a live stream. `params` must be the structure that the kernel takes, and all
    /// memory that it names must stay allocated until the launch has ended.
    unsafe fn launch(
        &self,
        stream: Stream,
        grid: Grid,
        params: &[u8],
        watch: Watch,
    ) -> Result<Box<dyn Launch>>;

    /// The most threads that a block of it can have.
    fn most_block_threads(&self) -> u32;

    /// Registers per thread, on a GPU.
    fn registers(&self) -> Option<u32>;
}

/// A GPU, or the CPU simulator. Copies and fills have ended when they return.
pub trait Device: Send + Sync {
    /// What it is.
    fn info(&self) -> &DeviceInfo;

    /// How many bytes it could still allocate.
    fn free_memory(&self) -> Result<u64>;

    /// Allocates its own memory, with any contents. [`DeviceMemory`](super::DeviceMemory) is the
    /// only caller.
    fn allocate(&self, capacity: Capacity) -> Result<Shared>;

    /// Makes a dma-buf of whole GPU pages in one of its allocations.
    fn export(&self, address: u64, capacity: Capacity) -> Result<OwnedFd>;

    /// Allocates zeroed host memory that it can address, and returns its own address of that.
    fn allocate_host(&self, capacity: Capacity) -> Result<(HostMemory, u64)>;

    /// Lets it address host memory.
    fn share(&self, memory: &Arc<HostMemory>) -> Result<Shared>;

    /// Lets it address another device's registers.
    fn share_registers(&self, registers: &Arc<HostMemory>) -> Result<Shared>;

    /// Pins a range of a read-only mapping, which every device can then read at the host's own
    /// addresses. Dropping the result waits for the kernels that are running.
    fn pin_in_place(&self, memory: &Arc<HostMemory>, range: Range<u64>) -> Result<Guard>;

    /// Copies to it. This works while a kernel runs.
    ///
    /// # Safety
    /// The range must be inside an allocation of this device.
    unsafe fn upload(&self, address: u64, from: &[u8]) -> Result<()>;

    /// Puts a copy to it on `stream`.
    ///
    /// # Safety
    /// As for `upload`. `stream` must be a live stream with nothing but such copies on it, and `from` must
    /// stay as it is until the copy has ended.
    unsafe fn start_upload(&self, _stream: Stream, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.upload(address, from) }
    }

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

    /// Whether [`Device::load`] has nothing left to compile or load for these arguments.
    fn is_loaded(&self, _program: &Program, _defines: &[&str]) -> bool {
        true
    }

    /// A stream that waits for no other, and is the caller's alone until the guard is dropped.
    fn lease_stream(&self) -> Result<(Stream, Guard)>;

    /// Whether a caller's stream is being captured into a CUDA graph. It is an error if the stream is
    /// another context's.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn check_stream(&self, stream: Stream) -> Result<bool>;

    /// Keeps `owner` for as long as the graph lives into which `stream` is being captured. Another thread
    /// then drops it. Returns an id that no other capture of this process has.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn keep_with_graph(&self, stream: Stream, owner: Guard) -> Result<u64>;

    /// Marks this point of the graph into which `stream` is being captured. The result stands for the
    /// graph's work up to here in its latest replay, and has ended while there has been none.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn mark_replays(&self, stream: Stream) -> Result<Box<dyn Launch>>;

    /// Makes later work on `stream` wait until the 32 bits at `address` are zero. That takes no
    /// multiprocessor. The result can tell nothing, as with [`Watch::Nothing`].
    ///
    /// # Safety
    /// `stream` must be a live stream, and `address` its address of host memory that outlives the wait.
    unsafe fn wait_for_zero(&self, stream: Stream, address: u64) -> Result<Box<dyn Launch>>;

    /// Waits for all of its work. That is an error while any stream of its context is being captured,
    /// and spoils the capture.
    fn synchronize(&self) -> Result<()>;

    /// Whether its context still exists. A program may have reset the GPU before it exits.
    fn is_alive(&self) -> bool {
        true
    }

    /// All that a caller has put on `stream` so far, as one launch that is not timed.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    unsafe fn mark(&self, stream: Stream) -> Result<Box<dyn Launch>>;
}
