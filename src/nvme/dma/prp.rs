//! Physical region pages: how a command names memory that is scattered on the bus.

use super::{BusAddr, Mapping};
use crate::nvme::spec::{PAGE, Prps};

const SLOTS_PER_PAGE: u64 = PAGE / 8;

/// The room that the list of any transfer of up to `bytes` needs. Lists that are this far apart,
/// from a page boundary on, cross a page only where they must.
///
/// The least is 512 bytes, since some controllers corrupt data when a list is aligned to less.
pub fn list_bytes(bytes: u64) -> u64 {
    // An unaligned transfer touches one page more, but the list leaves out the first.
    let entries = bytes.div_ceil(PAGE);
    if entries <= SLOTS_PER_PAGE {
        (entries * 8).next_power_of_two().max(512)
    } else {
        (entries - 1).div_ceil(SLOTS_PER_PAGE - 1) * PAGE
    }
}

/// The data pointer of a transfer that touches one page, if this is one.
#[inline(always)]
pub fn one_page(data: &Mapping, offset: u64, length: u64) -> Option<Prps> {
    (offset % PAGE + length <= PAGE).then(|| Prps { first: data.bus(offset).0, second: 0 })
}

/// The data pointer for `length` bytes at `offset` in `data`, where `offset` is a multiple of 4.
///
/// Beyond two pages it needs a list, for which [`list_bytes`] are free at `list_offset` in `lists`.
/// It calls `store` with the offset in `lists` and the value of each entry.
pub fn build(
    data: &Mapping,
    offset: u64,
    length: u64,
    lists: &Mapping,
    list_offset: u64,
    mut store: impl FnMut(u64, BusAddr),
) -> Prps {
    if let Some(prps) = one_page(data, offset, length) {
        return prps;
    }
    let (first, mut page, end) = (data.bus(offset).0, (offset / PAGE + 1) * PAGE, offset + length);
    if end <= page + PAGE {
        return Prps { first, second: data.bus(page).0 };
    }
    let mut slot = list_offset;
    while page < end {
        // A page's last slot chains to the next page, unless it can hold the last entry.
        if (slot + 8).is_multiple_of(PAGE) && page + PAGE < end {
            store(slot, lists.bus(slot + 8));
            slot += 8;
        }
        store(slot, data.bus(page));
        slot += 8;
        page += PAGE;
    }
    Prps { first, second: lists.bus(list_offset).0 }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Pages in reverse order, with gaps.
    fn scattered(base: u64, bytes: u64, shift: u32) -> Mapping {
        let pages = (0..bytes.div_ceil(1 << shift)).rev().map(|i| BusAddr(base + (i << shift) * 3));
        // SAFETY: no drive is given it.
        unsafe { Mapping::new(pages.collect(), shift, Box::new(())) }
    }

    /// The page addresses that a controller finds, by the specification's rules.
    fn walk(prps: Prps, length: u64, memory: &HashMap<u64, u64>) -> Vec<u64> {
        let touched = (prps.first % PAGE + length).div_ceil(PAGE) as usize;
        let mut pages = vec![prps.first];
        match touched {
            1 => assert_eq!(prps.second, 0),
            2 => pages.push(prps.second),
            _ => {
                let mut slot = prps.second;
                while pages.len() < touched {
                    if slot % PAGE == PAGE - 8 && touched - pages.len() > 1 {
                        slot = memory[&slot];
                        assert_eq!(slot % PAGE, 0);
                    }
                    pages.push(memory[&slot]);
                    slot += 8;
                }
            }
        }
        pages
    }

    fn lengths() -> impl Strategy<Value = u64> {
        let near = |pages: u64| (pages - 2) * PAGE..(pages + 2) * PAGE;
        prop_oneof![1..4 * PAGE, near(512), near(1023), 1..(32u64 << 20)]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_controller_finds_every_page(
            offset in prop_oneof![(0..64u64).prop_map(|n| n * PAGE), (0..65536u64).prop_map(|n| n * 4)],
            length in lengths(),
            shift in prop_oneof![Just(12u32), Just(16)],
            id in 0..20u64,
        ) {
            let room = list_bytes(length);
            let data = scattered(1 << 40, offset + length, shift);
            let lists = scattered(1 << 50, (id + 1) * room, 12);
            let mut memory = HashMap::new();
            let prps = build(&data, offset, length, &lists, id * room, |at, entry| {
                assert!((id * room..(id + 1) * room).contains(&at), "outside the id's own list");
                memory.insert(lists.bus(at).0, entry.0);
            });
            let later = (offset / PAGE + 1..(offset + length).div_ceil(PAGE)).map(|n| n * PAGE);
            let expected: Vec<_> = [offset].into_iter().chain(later).map(|at| data.bus(at).0).collect();
            prop_assert_eq!(walk(prps, length, &memory), expected);
        }
    }
}
