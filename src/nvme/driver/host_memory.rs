//! The host memory buffer (HMB), in which a drive without DRAM keeps its tables. Such a drive works
//! without one, but its random reads are much slower.

use zerocopy::IntoBytes;

use crate::{
    Result, error,
    log::log,
    nvme::{
        dma::{BusAddr, Contiguity, DmaMemory, Length},
        spec::{Command, HostMemoryWish, PAGE},
        transport::Transport,
    },
    system::Machine,
    units::Bytes,
};

/// Linux lends no more by default either.
const MOST_BYTES: u64 = 128 << 20;
/// Under a memlock limit, at most this part of it is lent. The rest is for queues and data.
const SHARE_OF_MEMLOCK: u64 = 4;

/// A descriptor of the list: the bus address of a contiguous part, and its pages.
type Descriptor = [u64; 2];

/// It must outlive the controller's next reset.
pub struct HostBuffer {
    /// What gives it to the controller.
    pub command: Command,
    _memory: [DmaMemory; 2],
}

/// The longest runs of `pages` that are contiguous on the bus and that the controller takes.
fn describe(pages: impl Iterator<Item = BusAddr>, wish: HostMemoryWish) -> Vec<Descriptor> {
    let mut parts = Vec::<Descriptor>::new();
    for BusAddr(page) in pages {
        match parts.last_mut() {
            Some([start, count]) if *start + *count * PAGE == page => *count += 1,
            _ => parts.push([page, 1]),
        }
    }
    parts.retain(|[_, count]| count * PAGE >= wish.least_part);
    parts.sort_by_key(|&[_, count]| std::cmp::Reverse(count));
    // The list itself must be contiguous, which one page is.
    let most = PAGE as usize / size_of::<Descriptor>();
    parts.truncate(if wish.most_parts == 0 { most } else { most.min(wish.most_parts.into()) });
    parts
}

impl HostBuffer {
    /// `None` if the drive `name` wants none, or if that much cannot be had.
    pub fn allocate(name: &str, transport: &dyn Transport, wish: HostMemoryWish) -> Option<Self> {
        let buffer = (wish.preferred > 0).then(|| Self::try_allocate(transport, wish))?;
        buffer.inspect_err(|why| log!(WARN, "{name} gets no host memory: {}", why.message())).ok()
    }

    fn try_allocate(transport: &dyn Transport, wish: HostMemoryWish) -> Result<Self> {
        let machine = Machine::this();
        let limit = machine.memlock_limit().filter(|_| machine.memlock_binds());
        let most = limit.map_or(MOST_BYTES, |limit| MOST_BYTES.min(limit / SHARE_OF_MEMLOCK));
        let (bytes, least) = (wish.preferred.min(most) / PAGE * PAGE, wish.least.max(PAGE));
        let too_little = |bytes| {
            error!(OutOfMemory, "it needs {}, and {} can be lent", Bytes(least), Bytes(bytes))
        };
        if bytes < least {
            return Err(too_little(bytes));
        }
        let data = transport.allocate(Length(bytes).padded(PAGE)?, Contiguity::Wanted)?;
        let pages = (0..bytes).step_by(PAGE as usize).map(|offset| data.mappings[0].bus(offset));
        let parts = describe(pages, wish);
        let pages: u64 = parts.iter().map(|[_, count]| count).sum();
        if pages * PAGE < least {
            return Err(too_little(pages * PAGE));
        }
        let list = transport.allocate(Length(PAGE).padded(PAGE)?, Contiguity::Any)?;
        list.memory.as_ref().write(0, parts.as_bytes());
        let BusAddr(address) = list.mappings[0].bus(0);
        let command = Command::enable_host_memory(pages as u32, address, parts.len() as u32);
        Ok(Self { command, _memory: [data, list] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_parts_are_lent_and_short_ones_left_out() {
        let pages = [1, 10, 11, 20, 21, 22, 23, 30, 31, 32].map(|page| BusAddr(page * PAGE));
        let parts = |least_part, most_parts| {
            describe(
                pages.into_iter(),
                HostMemoryWish { least_part, most_parts, ..Default::default() },
            )
        };
        assert_eq!(parts(0, 2), [[20 * PAGE, 4], [30 * PAGE, 3]]);
        assert_eq!(parts(2 * PAGE, 0), [[20 * PAGE, 4], [30 * PAGE, 3], [10 * PAGE, 2]]);
    }
}
