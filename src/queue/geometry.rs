//! How many queues, CIDs and ring entries GPU queues get.

use super::{Path, QueueConfig, route::Route};
use crate::{
    Result,
    cuda::DeviceInfo,
    error,
    nvme::{driver::Controller, spec::PAGE, volume::Volume},
    units::Bytes,
};

/// The most queue pairs that one GPU drives on one controller.
const MOST_QUEUES: u32 = 1024;
/// The most commands in flight on one of them. A late wait's grace grows with it.
const MOST_CIDS: u32 = 16383;
/// A submission ring of this many, and one, fills a GPU page.
const USUAL_CIDS: u32 = 1023;
/// The commands in flight on a PCIe drive. This covers 100 µs at 5 million a second, and flash can get
/// slower with more.
const USUAL_IN_FLIGHT: u32 = 512;
/// Its PRP list fits one page, so a kernel never chains lists.
const LARGEST_COMMAND: u64 = 2 << 20;
/// Larger commands gain nothing on the staged path, and leave room for fewer.
const LARGEST_STAGED_COMMAND: u64 = 128 << 10;
/// The bounce pool, unless a depth is asked for, and the most that it may ever be.
const USUAL_POOL: u64 = 128 << 20;
const LARGEST_POOL: u64 = 1 << 30;

/// What the GPU and every controller allow.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub members: u32,
    pub queue_pairs: u32,
    pub useful_queues: u32,
    /// The most commands in flight on each member.
    pub in_flight: u32,
    pub max_entries: u32,
    pub max_transfer: u64,
    pub block_bytes: u64,
    pub resident_threads: u32,
}

impl Limits {
    pub fn of(device: &DeviceInfo, volume: &Volume, config: &QueueConfig, route: Route) -> Self {
        let least = |of: fn(&Controller) -> u32| {
            volume.controllers().map(|one| of(one)).fold(u32::MAX, u32::min)
        };
        let share =
            if config.leave_room { least(Controller::free_queue_pairs) / 2 } else { u32::MAX };
        let is_limited = volume.crosses_pcie() && config.queues.or(config.depth).is_none();
        Self {
            in_flight: config.in_flight.unwrap_or(if is_limited {
                USUAL_IN_FLIGHT
            } else {
                u32::MAX
            }),
            members: volume.members().len() as u32,
            queue_pairs: least(|one| one.queue_pairs().into())
                - u32::from(route.has_ordering_queue()),
            useful_queues: least(|one| one.transport().useful_queues()).min(share),
            max_entries: least(|one| one.capabilities().max_entries),
            max_transfer: volume.max_transfer(),
            block_bytes: volume.block_bytes(),
            resident_threads: device.resident_threads,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// On each member.
    pub queues: u32,
    pub cids: u32,
    pub sq_entries: u32,
    pub cq_entries: u32,
    /// The largest command: a power of two.
    pub command_bytes: u64,
}

impl Geometry {
    pub fn plan(config: &QueueConfig, path: Path, limits: &Limits) -> Result<Self> {
        let within = |what, value: Option<u32>, most| match value {
            Some(value) if !(1..=most).contains(&value) => {
                Err(error!(Usage, "{what} must be from 1 to {most}, not {value}"))
            }
            _ => Ok(()),
        };
        within("the number of GPU queues", config.queues, MOST_QUEUES)?;
        within("the depth of a GPU queue", config.depth, MOST_CIDS)?;

        let largest = if path == Path::Staged { LARGEST_STAGED_COMMAND } else { LARGEST_COMMAND };
        let command_bytes = (config.request_bytes.min(largest).next_power_of_two())
            .max(limits.block_bytes)
            .min(limits.max_transfer);
        // A warp keeps to one queue, so more queues than warps would stand idle.
        let warps = config.threads.clamp(1, limits.resident_threads.into()).div_ceil(32);
        let useful = limits.useful_queues.min(limits.queue_pairs).min(warps as u32);
        let queues = config.queues.unwrap_or(useful.min(limits.in_flight / 32).max(1));

        let per_warp = (config.threads.min(32).saturating_mul(config.requests_per_thread))
            .saturating_mul(config.request_bytes.div_ceil(command_bytes));
        let wanted = per_warp.saturating_mul(warps.div_ceil(queues.into()));
        let most = USUAL_CIDS.min(limits.in_flight / queues).max(1);
        let mut cids = config.depth.unwrap_or(wanted.clamp(1, most.into()) as u32);
        if path == Path::Staged {
            let pool = if config.depth.is_some() { LARGEST_POOL } else { USUAL_POOL };
            cids =
                cids.min((pool / command_bytes / u64::from(queues * limits.members)).max(1) as u32);
        }
        let sq_entries = (cids + 1).next_power_of_two();
        // Spare room lets the completion doorbell be rung once for many entries.
        let cq_entries = (2 * sq_entries).max(256);
        let planned = Self { queues, cids, sq_entries, cq_entries, command_bytes };
        let most = 1 << limits.max_entries.ilog2();
        Ok(planned.capped(most, most))
    }

    /// With rings of at most these sizes, which are powers of two.
    #[must_use]
    pub fn capped(self, sq_entries: u32, cq_entries: u32) -> Self {
        let (sq_entries, cq_entries) =
            (self.sq_entries.min(sq_entries), self.cq_entries.min(cq_entries));
        Self { cids: self.cids.min(sq_entries.min(cq_entries) - 1), sq_entries, cq_entries, ..self }
    }

    /// Completions to a doorbell. The ring then holds at most `cids + cq_batch - 1`, and never fills.
    pub fn cq_batch(&self) -> u32 {
        1 << (self.cq_entries - self.cids).ilog2()
    }

    /// The tickets that a queue's ring of marks holds. It fills whole cache lines.
    pub fn mark_bits(&self) -> u32 {
        (2 * self.sq_entries).max(1024)
    }

    /// Whether a command can touch more than two pages.
    pub fn needs_lists(&self) -> bool {
        self.command_bytes > PAGE
    }

    /// Why the depth is less than was asked for, if it is.
    pub fn shortfall(&self, config: &QueueConfig, limits: &Limits) -> Option<String> {
        let asked = config.depth.filter(|&depth| depth > self.cids)?;
        let entries = self.sq_entries.min(self.cq_entries);
        let reason = if self.cids + 1 < entries || entries > asked {
            format!("the bounce pool holds at most {}", Bytes(LARGEST_POOL))
        } else if entries * 2 > limits.max_entries {
            format!("the controller's rings hold {} entries", limits.max_entries)
        } else {
            format!("only rings of {entries} entries are contiguous on the bus")
        };
        Some(format!("the depth is {}, not {asked}: {reason}", self.cids))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_plan_keeps_what_the_device_code_relies_on(
            (queues, depth) in (option::of(1..=MOST_QUEUES), option::of(1..=MOST_CIDS)),
            (threads, requests_per_thread) in (prop_oneof![1..100u64, any::<u64>()], 1..1000u64),
            request_bytes in prop_oneof![1..(4u64 << 20), any::<u64>()],
            in_flight in prop_oneof![1..2000u32, Just(u32::MAX)],
            (staged, max_entries) in (any::<bool>(), prop_oneof![2..10u32, 2..=65536u32]),
            (block_shift, transfer_shift, contiguous_shift) in (9..=16u32, 16..30u32, 6..17u32),
        ) {
            let config = QueueConfig {
                queues, depth, threads, requests_per_thread, request_bytes, ..QueueConfig::default()
            };
            let limits = Limits {
                members: 1,
                queue_pairs: 64,
                useful_queues: 128,
                in_flight,
                max_entries,
                max_transfer: 1 << transfer_shift,
                block_bytes: 1 << block_shift,
                resident_threads: 270_336,
            };
            let path = if staged { Path::Staged } else { Path::Direct };
            let plan = Geometry::plan(&config, path, &limits).unwrap();
            let plan = plan.capped(1 << contiguous_shift, 4 << contiguous_shift);
            for entries in [plan.sq_entries, plan.cq_entries] {
                prop_assert!(entries.is_power_of_two() && entries <= max_entries);
                prop_assert!((1..entries).contains(&plan.cids));
            }
            prop_assert!(plan.cids + plan.cq_batch() - 1 < plan.cq_entries);
            prop_assert!(queues.or(depth).is_some() || plan.queues * plan.cids <= in_flight);
            prop_assert!(plan.command_bytes.is_power_of_two());
            let most = limits.max_transfer.min(LARGEST_COMMAND);
            prop_assert!((limits.block_bytes..=most).contains(&plan.command_bytes));
            let pool = u64::from(plan.queues) * u64::from(plan.cids) * plan.command_bytes;
            prop_assert!(!staged || pool <= LARGEST_POOL);
            prop_assert_eq!(plan.shortfall(&config, &limits).is_some(), depth > Some(plan.cids));
        }
    }
}
