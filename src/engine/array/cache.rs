//! One array's memory on a GPU, and what a launch has left in it.

use std::{ops::Range, sync::Arc};

use super::sys;
use crate::{
    Error, ErrorKind, Result,
    cuda::DeviceMemory,
    engine::coherence::{CacheKind, Coherence, Registration, WriteBack},
    error,
    nvme::{
        dma::{Layout, Length, Span},
        spec::Status,
        volume::Volume,
    },
    queue::{self, Buffer, GpuQueues},
    units::Bytes,
};

const SMALLEST_LINE: u64 = 512;
const LARGEST_LINE: u64 = 64 << 10;
const USUAL_LINE: u64 = 4096;
const WAYS: u64 = sys::NVM_ARRAY_WAYS as u64;
/// A kernel counts slots in 32 bits, and steps past the last.
const MOST_SLOTS: u64 = 1 << 31;

/// Which bytes of a drive are an array, and how they are cached.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArrayShape {
    /// Where it starts.
    pub offset: u64,
    /// The array's length, or all the rest.
    pub bytes: Option<u64>,
    /// The most GPU memory that its lines may take.
    pub cache_bytes: u64,
    /// The size of a line, or 4 KiB or a block, whichever is larger.
    pub line_bytes: Option<u64>,
    /// Whether kernels may write it.
    pub writable: bool,
}

impl ArrayShape {
    /// The array's bytes and the size of a line, if the shape suits `drive`.
    pub fn check(&self, drive: &Volume) -> Result<(Range<u64>, u64)> {
        let (name, size, block) = (drive.name(), drive.bytes(), drive.block_bytes());
        let line = self.line_bytes.unwrap_or(USUAL_LINE.max(block));
        if !line.is_power_of_two() || !(SMALLEST_LINE..=LARGEST_LINE).contains(&line) {
            return Err(error!(Usage, "a line is a power of two from 512 to 65536, not {line}"));
        }
        if line < block {
            return Err(error!(Invalid, "a line of {line} bytes is less than a block of {name}")
                .with_help(format!("use {block} or more")));
        }
        if self.cache_bytes < WAYS * line {
            let (cache, least) = (Bytes(self.cache_bytes), Bytes(WAYS * line));
            return Err(error!(
                Usage,
                "a cache of {cache} is too small: {WAYS} lines take {least}"
            ));
        }
        if self.writable && !drive.is_writable() {
            return Err(error!(Usage, "cannot make a writable array: {name} is open for reading"));
        }
        let (offset, bytes) = (self.offset, self.bytes.unwrap_or(size.saturating_sub(self.offset)));
        let end = offset.checked_add(bytes).filter(|&end| end <= size).ok_or_else(|| {
            error!(
                Invalid,
                "an array of {bytes} bytes at {offset} does not fit the {size} of {name}"
            )
        })?;
        if (bytes / line + 2) >> sys::NVM_ARRAY_LINE_BITS != 0 {
            return Err(error!(Unsupported, "{} is over 2^40 lines of {line} bytes", Bytes(bytes))
                .with_help("use larger lines"));
        }
        Ok((offset..end, line))
    }
}

/// What a cache has done since it was made.
///
/// A table's cache counts rows. Each index that a gather found there is a hit, and any other a miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArrayCounts {
    /// Accesses that found their line cached, or on its way.
    pub hits: u64,
    /// Lines that were brought in, by an access or a prefetch, or that `for_each` read in place.
    pub misses: u64,
    /// Lines that made room for those.
    pub evictions: u64,
    /// Dirty lines that reached the drive.
    pub write_backs: u64,
}

impl ArrayCounts {
    /// The sums of the counter shards at `span`.
    pub(crate) fn download(memory: &DeviceMemory, span: Span) -> Result<Self> {
        let counter_shards: Vec<sys::nvm_array_counts> =
            memory.to_vec(span.offset, sys::NVM_ARRAY_COUNTER_SHARDS as usize)?;
        let sum = |count: fn(&sys::nvm_array_counts) -> u64| counter_shards.iter().map(count).sum();
        Ok(Self {
            hits: sum(|shard| shard.hits),
            misses: sum(|shard| shard.misses),
            evictions: sum(|shard| shard.evictions),
            write_backs: sum(|shard| shard.write_backs),
        })
    }
}

/// The lines, and the tables that kernels keep about them.
pub struct Cache {
    _slots: Buffer,
    tables: DeviceMemory,
    sets: Span,
    counter_shards: Span,
    fault: Span,
    /// The slots to write back, in the order of their lines.
    write_order: Span,
    pub registration: Registration,
    descriptor: sys::nvm_array,
    /// Whether kernels have had a chance to write it since its last write-back.
    pub may_be_dirty: bool,
}

impl Cache {
    pub fn new(
        queues: &GpuQueues,
        coherence: &Arc<Coherence>,
        shape: &ArrayShape,
        serial: u32,
        write_back: Option<WriteBack>,
    ) -> Result<Self> {
        let (range, line) = shape.check(queues.volume())?;
        let mut drive = queue::sys::nvm_drive { array_serial: serial, ..queues.descriptor() };
        let base = range.start / line * line;
        let blocks = range.start >> drive.block_shift..range.end.div_ceil(1 << drive.block_shift);
        let registration = coherence.register(&range, CacheKind::Lines { write_back })?;
        let lines = (range.end - base).div_ceil(line).max(1);
        let set_count =
            ((shape.cache_bytes / line).min(MOST_SLOTS) / WAYS).min(lines.div_ceil(WAYS));
        if lines <= set_count * WAYS {
            drive.flags |= queue::sys::NVM_FLAG_ROOM_FOR_ALL;
        }

        let in_context = |error: Error| error.context("cannot make an array's cache");
        let slots = queues.buffer(Length(set_count * WAYS * line)).map_err(in_context)?;
        let mut layout = Layout::default();
        let fault = layout.array::<sys::nvm_array_fault>(1)?;
        let copy = layout.array::<sys::nvm_array>(1)?;
        let counter_shards =
            layout.array::<sys::nvm_array_counts>(sys::NVM_ARRAY_COUNTER_SHARDS.into())?;
        let sets = layout.array::<sys::nvm_array_set>(set_count)?;
        let line_ios = layout.array::<sys::nvm_array_line_io>(set_count * WAYS)?;
        let write_order = layout.array::<u32>(if shape.writable { set_count * WAYS } else { 0 })?;
        let tables = DeviceMemory::new(queues.device(), layout.length()).map_err(in_context)?;
        let at = |span: Span| tables.address() + span.offset;
        let descriptor = sys::nvm_array {
            bytes: range.end - range.start,
            drive,
            slots: slots.descriptor(),
            copy: at(copy),
            sets: at(sets),
            line_ios: at(line_ios),
            counter_shards: at(counter_shards),
            fault: at(fault),
            reciprocal: u64::MAX / set_count,
            base_block: base >> drive.block_shift,
            first_block: blocks.start,
            end_block: blocks.end,
            set_count: set_count as u32,
            start: (range.start - base) as u32,
            line_shift: line.ilog2(),
            writable: shape.writable.into(),
        };
        tables.upload(copy.offset, &descriptor)?;
        Ok(Self {
            _slots: slots,
            tables,
            sets,
            counter_shards,
            fault,
            write_order,
            registration,
            descriptor,
            may_be_dirty: false,
        })
    }

    /// What a kernel takes as an `nvm::Array`.
    pub fn descriptor(&self) -> sys::nvm_array {
        self.descriptor
    }

    pub fn slots(&self) -> u64 {
        u64::from(self.descriptor.set_count) * WAYS
    }

    pub fn line_bytes(&self) -> u64 {
        1 << self.descriptor.line_shift
    }

    pub fn is_writable(&self) -> bool {
        self.descriptor.writable != 0
    }

    pub fn counts(&self) -> Result<ArrayCounts> {
        ArrayCounts::download(&self.tables, self.counter_shards)
    }

    /// The tag and the index of each dirty slot. A tag starts with its line's number.
    fn dirty_slots(&self) -> Result<Vec<(u64, u32)>> {
        let sets: Vec<sys::nvm_array_set> =
            self.tables.to_vec(self.sets.offset, self.descriptor.set_count as usize)?;
        let slots = sets.iter().flat_map(|set| set.tags.into_iter().zip(set.states)).zip(0..);
        let dirty = slots.filter(|((_, state), _)| state & sys::NVM_LINE_DIRTY != 0);
        Ok(dirty.map(|((tag, _), slot)| (tag, slot)).collect())
    }

    /// How many lines have yet to be written back.
    pub fn dirty_lines(&self) -> Result<usize> {
        Ok(self.dirty_slots()?.len())
    }

    /// Lists the dirty slots at [`Self::write_order`], by address, and returns their number. Flash
    /// that was written out of order reads back much more slowly.
    pub fn plan_write_back(&self) -> Result<u64> {
        let mut dirty = self.dirty_slots()?;
        dirty.sort_unstable();
        let slots: Vec<u32> = dirty.into_iter().map(|(_, slot)| slot).collect();
        self.tables.upload(self.write_order.offset, &slots[..]).map(|()| slots.len() as u64)
    }

    /// The GPU's address of that list.
    pub fn write_order(&self) -> u64 {
        self.tables.address() + self.write_order.offset
    }

    fn fault(&self) -> Result<sys::nvm_array_fault> {
        Ok(self.tables.to_vec(self.fault.offset, 1)?[0])
    }

    /// After a flush: an error if a write-back has failed since the one before.
    pub fn take_failed_write(&self) -> Result<()> {
        let fault = self.fault()?;
        if fault.failed_write == 0 {
            return Ok(());
        }
        self.tables
            .upload(self.fault.offset, &sys::nvm_array_fault { failed_write: 0, ..fault })?;
        Err(failed_write(fault.failed_write))
    }

    /// After a launch, when the drive is idle: lets transfers start again if it had stopped, and
    /// reports an access that was refused.
    pub fn take_fault(&self) -> Result<()> {
        let fault = self.fault()?;
        if fault.stopped | fault.code != 0 {
            let kept =
                sys::nvm_array_fault { failed_write: fault.failed_write, ..Default::default() };
            self.tables.upload(self.fault.offset, &kept)?;
        }
        let sys::nvm_array_fault { first, count, item_bytes, .. } = fault;
        let why = match fault.code {
            queue::sys::NVM_OK => return Ok(()),
            queue::sys::NVM_DRIVE_ERROR => return Err(failed_write(first)),
            queue::sys::NVM_READ_ONLY => "it is a write, and the array is not writable".into(),
            queue::sys::NVM_BAD_BUFFER => {
                "it was compiled with the headers of another version of nvm-gpu".into()
            }
            queue::sys::NVM_BAD_ALIGNMENT => {
                format!("the array's offset is not aligned for items of {item_bytes} bytes")
            }
            _ => {
                let items = self.descriptor.bytes / item_bytes.max(1);
                format!("the array has {items} items of {item_bytes} bytes")
            }
        };
        let what = match count {
            1 => format!("item {first}"),
            _ => format!("{count} items from {first}"),
        };
        Err(error!(Invalid, "a kernel's access to {what} was refused: {why}"))
    }
}

/// For a flush that itself got through. `status` is that of the earlier write-back.
fn failed_write(status: u64) -> Error {
    let (kind, why) = match (status & 0xff) as u32 {
        queue::sys::NVM_DRIVE_ERROR => {
            let status = Status::from_field((status >> 8) as u16);
            (ErrorKind::Command(status), status.to_string())
        }
        _ => (ErrorKind::Controller, "the error of its launch says why".into()),
    };
    Error::new(kind, format!("a write-back of an array failed since its last flush: {why}"))
        .with_help("this flush has written the line, so nothing is lost; the next can succeed")
}
