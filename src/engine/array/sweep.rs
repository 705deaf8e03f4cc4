//! The kernel that goes through an array's cache for the host.

use std::ops::Range;

use super::{cache::Cache, sys};
use crate::{
    Result,
    cuda::{Grid, Kernel, Launch, Program, Stream},
    queue::GpuQueues,
};

/// The kernel that sweeps a cache for the host.
pub const SWEEP: Program = crate::program!(nvm_cache_sweep, "", "sweep.cu", ["sweep.h"]);

/// More would only wait for room in the queues.
const SWEEP_THREADS: u64 = 32768;
/// A GPU with a display ends a kernel that runs for seconds, so there one writes no more than this.
const WATCHDOG_BYTES: u64 = 16 << 20;
/// A list of dirty lines is long enough with this many for each thread of the sweep.
const LISTED_LINES_PER_THREAD: u64 = 4;

/// One launch of the sweep kernel.
pub struct Sweep {
    array: sys::nvm_array,
    operation: sys::nvm_sweep_op,
    /// The slots, or their places in the list at `order` if that is not 0.
    slots: Range<u64>,
    order: u64,
    /// The address of an `nvm_dirty_list`, or 0.
    dirty: u64,
}

impl Sweep {
    fn of_all(cache: &Cache, operation: sys::nvm_sweep_op) -> Self {
        Self { array: cache.descriptor(), operation, slots: 0..cache.slots(), order: 0, dirty: 0 }
    }

    /// Ends the prefetches that no thread waited for.
    pub fn drain(cache: &Cache) -> Self {
        Self::of_all(cache, sys::NVM_SWEEP_DRAIN)
    }

    /// Drains, and forgets every clean line.
    pub fn discard(cache: &Cache) -> Self {
        Self::of_all(cache, sys::NVM_SWEEP_DISCARD)
    }

    /// Flushes the array's drive.
    pub fn flush(cache: &Cache) -> Self {
        Self { slots: 0..1, ..Self::of_all(cache, sys::NVM_SWEEP_FLUSH) }
    }

    /// Adds further dirty lines to the list at `dirty`, which has room for [`Sweeper::most_listed_lines`].
    pub fn list(cache: &Cache, dirty: u64) -> Self {
        Self { dirty, ..Self::of_all(cache, sys::NVM_SWEEP_LIST) }
    }

    /// Records that the lines of the list at `dirty` have been written back.
    pub fn mark_clean(cache: &Cache, dirty: u64) -> Self {
        Self { dirty, ..Self::of_all(cache, sys::NVM_SWEEP_MARK_CLEAN) }
    }

    /// The sweeps that write the dirty lines back by command. Writes to the page cache need no order, since
    /// Linux gives them one, and sorting the lines would take longer than writing them.
    pub fn write_back(cache: &Cache, queues: &GpuQueues, to_page_cache: bool) -> Result<Vec<Self>> {
        let (count, order) = if to_page_cache {
            (cache.slots(), 0)
        } else {
            (cache.plan_write_back()?, cache.write_order())
        };
        let share = if queues.device().info().watchdog {
            WATCHDOG_BYTES / cache.line_bytes()
        } else {
            cache.slots()
        };
        let part = |first| Self {
            slots: first..count.min(first + share),
            order,
            ..Self::of_all(cache, sys::NVM_SWEEP_WRITE_BACK)
        };
        Ok((0..count).step_by(share as usize).map(part).collect())
    }
}

/// The sweep kernel, compiled for one set of queues.
pub struct Sweeper {
    kernel: Kernel<sys::nvm_sweep_params>,
    most_threads: u64,
    most_writing_threads: u64,
}

impl Sweeper {
    pub fn load(queues: &GpuQueues) -> Result<Self> {
        let (device, volume) = (queues.device(), queues.volume());
        let most_threads = SWEEP_THREADS.min(device.info().resident_threads.into());
        // Only one warp's commands are sure to reach a drive in order.
        let in_order = most_threads.min(32 * volume.members().len() as u64);
        Ok(Self {
            kernel: Kernel::load(&**device, &SWEEP, queues.defines())?,
            most_threads,
            most_writing_threads: if volume.crosses_pcie() { in_order } else { most_threads },
        })
    }

    /// The most lines in one list. Each thread may add one after there are enough.
    pub fn most_listed_lines(&self) -> u64 {
        (LISTED_LINES_PER_THREAD + 1) * self.most_threads
    }

    /// Puts `sweep` on `stream`. A mark of the stream must follow.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device, and the array must outlive the kernel.
    pub unsafe fn enqueue(&self, stream: Stream, sweep: &Sweep) -> Result<Box<dyn Launch>> {
        let Sweep { array, operation: op, ref slots, order, dirty } = *sweep;
        let most = if op == sys::NVM_SWEEP_WRITE_BACK {
            self.most_writing_threads
        } else {
            self.most_threads
        };
        let threads = (slots.end - slots.start).min(most).next_multiple_of(32) as u32;
        let params = sys::nvm_sweep_params {
            array,
            order,
            dirty,
            enough_lines: LISTED_LINES_PER_THREAD * self.most_threads,
            op,
            threads,
            first_slot: slots.start as u32,
            end_slot: slots.end as u32,
        };
        // SAFETY: this is the kernel's structure, and the caller vouches for the rest.
        unsafe { self.kernel.enqueue(stream, Grid::covering(threads), &params) }
    }
}
