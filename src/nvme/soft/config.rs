//! What an emulated drive looks like, and the `k=v,...` text that describes one.

use std::{sync::Arc, time::Duration};

use super::{Faults, Timing};
use crate::{
    Result, error,
    nvme::{
        dma::{HostMemory, Length},
        spec::{PAGE, registers::Capabilities},
    },
    units::{parse_size, parse_time},
};

/// The controller and its one namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The number of blocks.
    pub blocks: u64,
    /// A block is 2^`block_shift` bytes.
    pub block_shift: u32,
    /// The largest transfer in bytes, if there is a limit.
    pub max_transfer: Option<u64>,
    /// The most entries in a ring.
    pub max_entries: u32,
    /// The number of I/O queue pairs.
    pub queues: u16,
    /// Bytes from one doorbell to the next.
    pub doorbell_stride: u32,
    /// Whether writes are allowed.
    pub writable: bool,
}

impl Shape {
    /// The default controller over `bytes`. A last partial block counts as a block.
    pub fn new(bytes: u64, block_shift: u32, writable: bool) -> Self {
        Self {
            blocks: bytes.div_ceil(1 << block_shift),
            block_shift,
            max_transfer: Some(1 << 20),
            max_entries: 65536,
            queues: 256,
            // A cache line each, so that threads which poll neighbouring queues share none.
            doorbell_stride: 64,
            writable,
        }
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_entries: self.max_entries,
            contiguous_queues: true,
            timeout: Duration::from_secs(5),
            doorbell_stride: self.doorbell_stride,
            nvm_commands: true,
            min_page: PAGE,
            has_crto: false,
        }
    }

    /// Memory for the doorbells, the admin queue's first.
    pub fn allocate_doorbells(&self) -> Result<Arc<HostMemory>> {
        let bytes = 2 * (u64::from(self.queues) + 1) * u64::from(self.doorbell_stride);
        Ok(Arc::new(HostMemory::anonymous(Length(bytes).padded(PAGE)?)?))
    }
}

/// The keys of `emu` and `emu-gpu`.
#[derive(Clone, Debug, PartialEq)]
pub struct EmuConfig {
    /// Read-only until the caller says otherwise.
    pub shape: Shape,
    /// When commands complete.
    pub timing: Timing,
    /// What goes wrong.
    pub faults: Faults,
    /// Whether a read moves only its first 16 bytes, which leaves the queue as the limit.
    pub heads_only: bool,
    /// Its place in a stripe. No key sets this.
    pub origin: crate::pattern::Origin,
}

const KEYS: &str = "the keys are size, block, mdts, mqes, queues, dstrd, latency, tail, iops, \
    reorder, seed and data, and the faults error-lba, corrupt-lba, drop, late, stray, fatal, vanish, lose \
    and lazy-data";

fn within(text: &str, low: u64, high: u64) -> Result<u64> {
    let value = parse_size(text)?;
    if (low..=high).contains(&value) {
        return Ok(value);
    }
    Err(error!(Usage, "it must be from {low} to {high}"))
}

fn power_of_two(text: &str, low: u64, high: u64) -> Result<u64> {
    Some(within(text, low, high)?)
        .filter(|value| value.is_power_of_two())
        .ok_or_else(|| error!(Usage, "it must be a power of two"))
}

fn pair<'a>(text: &'a str, example: &str) -> Result<(&'a str, &'a str)> {
    text.split_once('@').ok_or_else(|| error!(Usage, "it must look like {example}"))
}

impl EmuConfig {
    /// Parses what follows `emu:`, which may be empty.
    pub fn parse(keys: &str) -> Result<Self> {
        let mut size = 1 << 40;
        let shape = Shape::new(size, 9, false);
        let mut config = Self {
            shape,
            timing: Timing::default(),
            faults: Faults::default(),
            heads_only: false,
            origin: Default::default(),
        };
        for part in keys.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (key, value) = part.split_once('=').ok_or_else(|| {
                error!(Usage, "'{part}' is not of the form key=value").with_help(KEYS)
            })?;
            config.set(key.trim(), value, &mut size).map_err(|error| error.context(part))?;
        }
        let block = 1 << config.shape.block_shift;
        if !size.is_multiple_of(block) {
            return Err(error!(Usage, "size={size} is not a whole number of {block}-byte blocks"));
        }
        if let Some(mdts) = config.shape.max_transfer.filter(|&mdts| mdts < block) {
            return Err(error!(Usage, "mdts={mdts} is less than one {block}-byte block"));
        }
        config.shape.blocks = size / block;
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &str, size: &mut u64) -> Result<()> {
        let (shape, timing, faults) = (&mut self.shape, &mut self.timing, &mut self.faults);
        let nth = |text| within(text, 1, u64::MAX).map(Some);
        match key {
            "size" => *size = within(value, 1, 1 << 62)?,
            "block" => shape.block_shift = power_of_two(value, 512, 65536)?.ilog2(),
            "mdts" if parse_size(value)? == 0 => shape.max_transfer = None,
            // MDTS cannot say one page: that would be zero, which means no limit.
            "mdts" => shape.max_transfer = Some(power_of_two(value, 2 * PAGE, 1 << 30)?),
            "mqes" => shape.max_entries = within(value, 2, 65536)? as u32,
            "queues" => shape.queues = within(value, 1, 65535)? as u16,
            "dstrd" => shape.doorbell_stride = 4 << within(value, 0, 10)?,
            "latency" => timing.latency = parse_time(value)?,
            "tail" => {
                let (time, share) = pair(value, "5ms@0.001")?;
                let share = share.trim().parse().ok().filter(|share| (0.0..=1.0).contains(share));
                timing.tail_share =
                    share.ok_or_else(|| error!(Usage, "the share must be from 0 to 1"))?;
                timing.tail = parse_time(time)?;
            }
            "iops" => timing.iops = Some(within(value, 1, 1 << 34)?),
            "reorder" => timing.reorder = within(value, 0, 1)? == 1,
            "seed" => timing.seed = parse_size(value)?,
            "data" if matches!(value, "all" | "head") => self.heads_only = value == "head",
            "data" => return Err(error!(Usage, "it must be all or head")),
            "error-lba" => faults.error_block = Some(parse_size(value)?),
            "corrupt-lba" => faults.corrupt_block = Some(parse_size(value)?),
            "drop" => faults.drop = nth(value)?,
            "late" => {
                let (number, time) = pair(value, "100@2s")?;
                (faults.late, faults.lateness) = (nth(number)?, parse_time(time)?);
            }
            "stray" => faults.stray = nth(value)?,
            "fatal" => faults.fatal = nth(value)?,
            "vanish" => faults.vanish = nth(value)?,
            "lose" => faults.lose = nth(value)?,
            "lazy-data" => faults.lazy_data = within(value, 0, 1)? == 1,
            _ => return Err(error!(Usage, "no such key").with_help(KEYS)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_reach_their_fields_in_any_order() {
        let config = EmuConfig::parse("size=8T,mdts=0,tail=5ms@0.001,dstrd=2,block=4K").unwrap();
        assert_eq!((config.shape.blocks, config.shape.max_transfer), (1 << 31, None));
        assert_eq!(config.shape.doorbell_stride, 16);
        assert_eq!(config.timing.tail, Duration::from_millis(5));
    }

    #[test]
    fn a_bad_key_is_named() {
        let cases = [
            ("colour=red", "colour=red: no such key"),
            ("size", "'size' is not of the form key=value"),
            ("size=0", "size=0: it must be from 1"),
            ("size=1000", "not a whole number of 512-byte blocks"),
            ("block=1000", "block=1000: it must be a power of two"),
            ("block=64K,mdts=8K", "less than one 65536-byte block"),
            ("mqes=1", "mqes=1: it must be from 2 to 65536"),
            ("tail=5ms", "it must look like 5ms@0.001"),
            ("tail=5ms@nan", "the share must be from 0 to 1"),
            ("drop=0", "drop=0: it must be from 1"),
        ];
        for (keys, expected) in cases {
            let error = EmuConfig::parse(keys).unwrap_err();
            assert!(error.message().contains(expected), "{keys}: {error}");
        }
    }
}
