//! Writing an array's dirty lines to files by list, which takes the CPU less work than a command for each.
//!
//! A sweep lists some dirty lines, a batch writes them as ranges of the slots' memory, and another sweep marks
//! them clean. That is repeated until all slots have been looked at. No line is locked meanwhile, so no other
//! kernel may be using the array.

use std::{mem::offset_of, sync::Arc};

use crate::{
    Result,
    cuda::{Device, DeviceMemory, Stream, preload},
    engine::{
        array::{
            cache::Cache,
            sweep::{Sweep, Sweeper},
            sys::{nvm_dirty_line, nvm_dirty_list},
        },
        batch::{Call, Key, LIST_WRITES, Operation, PLAN_RANGES, Runner, TableState},
        source::Source,
    },
    file::Version,
    nvme::{
        dma::Length,
        volume::{Indices, Ranges, Rows, Selection, Wanted},
    },
    wait::Backoff,
};

const LINE_BYTES: u64 = size_of::<nvm_dirty_line>() as u64;
const HEADER_BYTES: u64 = size_of::<nvm_dirty_list>() as u64;

/// What one set of queues needs to write its arrays' lines by list.
pub struct LineLists {
    runner: Arc<Runner>,
    /// A table whose one row is the whole drive.
    whole: Arc<TableState>,
    /// An `nvm_dirty_list` and its lines.
    dirty: DeviceMemory,
    device: Arc<dyn Device>,
}

impl LineLists {
    /// The kernels are loaded now, since the last write-back may come as the process exits.
    pub fn new(source: &Arc<Source>, device: &Arc<dyn Device>, sweeper: &Sweeper) -> Result<Self> {
        preload(&**device, [(&PLAN_RANGES, &[][..]), (&LIST_WRITES, &[])]);
        let length = Length(HEADER_BYTES + sweeper.most_listed_lines() * LINE_BYTES);
        Ok(Self {
            runner: Runner::new(Key::of_writes(device.info().context, source), source, device)?,
            whole: TableState::of_range(Rows::one(0, source.storage().bytes())),
            dirty: DeviceMemory::small(device, length)?,
            device: device.clone(),
        })
    }

    /// Writes all dirty lines of `cache` to files that are at `version`. After a failure, the lines of the
    /// failed batch and all later ones are still dirty.
    pub fn write_back(&self, cache: &Cache, sweeper: &Sweeper, version: Version) -> Result<()> {
        let (stream, _lease) = self.device.lease_stream()?;
        let sweep = |sweep: Sweep| {
            // SAFETY: the stream is leased, and the array and the list outlive the wait.
            let (_launch, mut end) =
                unsafe { (sweeper.enqueue(stream, &sweep)?, self.device.mark(stream)?) };
            // A sweep takes less time than a sleep would.
            end.wait_with(Backoff::SPIN).map(drop)
        };
        let mut list = nvm_dirty_list::default();
        while u64::from(list.next_slot) < cache.slots() {
            self.dirty.upload(0, &nvm_dirty_list { count: 0, ..list })?;
            sweep(Sweep::list(cache, self.dirty.address()))?;
            self.dirty.download(0, &mut list)?;
            if list.count > 0 {
                // SAFETY: the stream is leased.
                unsafe { self.write_listed(cache, list.count.into(), stream, version) }?;
                sweep(Sweep::mark_clean(cache, self.dirty.address()))?;
            }
        }
        Ok(())
    }

    /// Writes the `count` lines that have been listed, and waits for that.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device.
    unsafe fn write_listed(
        &self,
        cache: &Cache,
        count: u64,
        stream: Stream,
        version: Version,
    ) -> Result<()> {
        let field = |offset: usize| Indices {
            address: self.dirty.address() + HEADER_BYTES + offset as u64,
            count,
            stride: LINE_BYTES as i64,
            bytes: 8,
            signed: false,
            padding: None,
        };
        let ranges = Ranges {
            offsets: field(offset_of!(nvm_dirty_line, offset)),
            lengths: field(offset_of!(nvm_dirty_line, bytes)),
            places: Some(field(offset_of!(nvm_dirty_line, place))),
            capacity: cache.slots() * cache.line_bytes(),
        };
        let selection =
            Selection { wanted: Wanted::Ranges(ranges), memory: cache.descriptor().slots.data };
        let call = Call {
            operation: Operation::Write,
            stream,
            is_captured: false,
            version,
            view: None,
            memory: Arc::new(Box::new(())),
            write: None,
            most_bytes: Some(count * cache.line_bytes()),
        };
        // SAFETY: the caller vouches for the stream, and the list and the slots outlive the wait below.
        let started = unsafe { self.runner.start(&self.whole, &selection, call) };
        let ended = self.runner.wait(|_| true);
        started.and(ended).and(self.whole.failure.take())
    }
}
