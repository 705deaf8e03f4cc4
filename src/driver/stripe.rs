//! One address space over several namespaces, its members.

use std::{ops::Range, slice, sync::Arc};

use super::{Controller, Namespace};
use crate::{
    Result,
    dma::{Capacity, Contiguity, HostMemory, Mapping, Region},
    error,
    pattern::Origin,
    spec::PAGE,
    units::Bytes,
};

/// A warp proves a path with one lane for each.
pub const MOST_MEMBERS: usize = 32;
/// A kernel counts a unit's blocks in 32 bits.
const LARGEST_UNIT: u64 = 1 << 30;

/// Where a stripe keeps its bytes. Stored data depends on this, and `stripe.cuh` does the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Striping {
    /// How many members take turns.
    pub members: u64,
    /// The bytes of a turn.
    pub unit: u64,
}

impl Striping {
    /// The unit of a stripe that has no manifest. It can never change.
    pub const USUAL_UNIT: u64 = 128 << 10;

    /// An error unless some drives could be striped so.
    pub fn check(&self) -> Result<()> {
        let Self { members, unit } = *self;
        if !(2..=MOST_MEMBERS as u64).contains(&members) {
            return Err(error!(Usage, "a stripe has 2 to {MOST_MEMBERS} members, not {members}"));
        }
        if !unit.is_power_of_two() || !(PAGE..=LARGEST_UNIT).contains(&unit) {
            let (least, most) = (Bytes(PAGE), Bytes(LARGEST_UNIT));
            return Err(error!(
                Usage,
                "a stripe's unit is a power of two from {least} to {most}, not {unit} bytes"
            ));
        }
        Ok(())
    }

    /// The member that holds byte `offset`, its place there, and the bytes to the end of its unit.
    pub fn locate(&self, offset: u64) -> (usize, u64, u64) {
        let (unit, within) = (offset / self.unit, offset % self.unit);
        (
            (unit % self.members) as usize,
            unit / self.members * self.unit + within,
            self.unit - within,
        )
    }

    /// The opposite: which of the stripe's bytes `member` holds.
    pub fn origin(&self, member: usize) -> Origin {
        let (first, gap) = (member as u64 * self.unit, (self.members - 1) * self.unit);
        Origin { first, unit_shift: self.unit.ilog2(), gap }
    }

    /// The bytes of `member` that hold a part of `range`.
    pub fn share(&self, member: usize, range: &Range<u64>) -> Range<u64> {
        let row = self.unit * self.members;
        let below = |end: u64| {
            end / row * self.unit
                + (end % row).saturating_sub(member as u64 * self.unit).min(self.unit)
        };
        below(range.start)..below(range.end)
    }
}

pub(super) struct Stripe {
    pub name: String,
    members: Vec<Namespace>,
    striping: Striping,
}

/// Host memory that every member can reach.
pub struct SharedRegion {
    /// Each member's view. Declared first, so that they end before the memory does.
    pub mappings: Vec<Mapping>,
    /// The CPU's view.
    pub memory: Arc<HostMemory>,
}

impl Namespace {
    /// Stripes namespaces of different controllers. It holds `bytes`, or as many whole rows of units
    /// as the smallest member has room for, by `sizes`.
    pub fn stripe(
        members: Vec<Self>,
        sizes: &[u64],
        unit: u64,
        bytes: Option<u64>,
    ) -> Result<Self> {
        let striping = Striping { members: members.len() as u64, unit };
        striping.check()?;
        let (first, row) = (&members[0], unit * striping.members);
        if let Some(bytes) = bytes.filter(|&bytes| bytes == 0 || !bytes.is_multiple_of(row)) {
            return Err(error!(Invalid, "a stripe of {bytes} bytes is not whole rows of {row}"));
        }
        let needed = bytes.map_or(unit, |bytes| bytes / striping.members);
        let kind = |member: &Self| member.controller().transport().kind();
        for (member, &size) in members.iter().zip(sizes) {
            let (name, block, other) = (member.name(), member.block_bytes(), first.name());
            let why = if kind(member) != kind(first) {
                format!(
                    "it is of the kind {}, and {other} of the kind {}",
                    kind(member),
                    kind(first)
                )
            } else if block != first.block_bytes() {
                format!("it has blocks of {block} bytes, and {other} of {}", first.block_bytes())
            } else if block > unit {
                format!("its blocks of {block} bytes are larger than the unit of {unit}")
            } else if size < needed {
                format!("it has {size} bytes, and each member needs {needed}")
            } else {
                continue;
            };
            return Err(error!(Invalid, "cannot stripe {name}: {why}"));
        }
        let rows = sizes.iter().min().map_or(0, |size| size / unit);
        let bytes = bytes.or(rows.checked_mul(row).filter(|bytes| bytes.leading_zeros() > 0));
        let bytes =
            bytes.ok_or_else(|| error!(Invalid, "a stripe must hold less than 2^63 bytes"))?;
        let names: Vec<_> = members.iter().map(Self::name).collect();
        let (name, mut whole) = (format!("stripe({})", names.join(", ")), first.clone());
        whole.blocks = bytes >> whole.block_shift();
        whole.stripe = Some(Arc::new(Stripe { name, members, striping }));
        Ok(whole)
    }

    /// A stripe's mapping.
    pub fn striping(&self) -> Option<Striping> {
        self.stripe.as_ref().map(|stripe| stripe.striping)
    }

    /// A stripe's members in order, or else itself alone.
    pub fn members(&self) -> &[Self] {
        self.stripe.as_ref().map_or(slice::from_ref(self), |stripe| &stripe.members)
    }

    /// Each member's controller.
    pub fn controllers(&self) -> impl Iterator<Item = &Arc<Controller>> {
        self.members().iter().map(Self::controller)
    }

    /// Zeroed host memory that every member can read and write.
    pub fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<SharedRegion> {
        let Region { mapping, memory } =
            self.controller().transport().allocate(capacity, contiguity)?;
        let others = self.controllers().skip(1);
        let others = others.map(|other| other.transport().map_host(&memory, capacity, contiguity));
        let mappings = [Ok(mapping)].into_iter().chain(others).collect::<Result<_>>()?;
        Ok(SharedRegion { mappings, memory })
    }

    /// An error that names the first controller that has failed or is gone.
    pub fn check_health(&self) -> Result<()> {
        self.controllers()
            .try_for_each(|one| one.check_health().map_err(|error| error.context(one.name())))
    }

    /// Shuts every controller down, even after one has failed to.
    pub fn shut_down(&self) -> Result<()> {
        self.controllers().map(|controller| controller.shut_down()).fold(Ok(()), Result::and)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_documented_mapping_holds() {
        let striping = Striping { members: 3, unit: Striping::USUAL_UNIT };
        assert_eq!(striping.locate(0), (0, 0, 131_072));
        assert_eq!(striping.locate(131_072), (1, 0, 131_072));
        assert_eq!(striping.origin(1).offset(344_640), 1_000_000);
        assert_eq!(striping.locate(1_000_000), (1, 344_640, 48_576));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn shares_are_the_bytes_that_each_member_holds(
            (members, unit) in (2..6u64, 1..9u64),
            (start, length) in (0..200u64, 0..200u64),
        ) {
            let (striping, range) = (Striping { members, unit }, start..start + length);
            for member in 0..members as usize {
                let places = range.clone().map(|offset| striping.locate(offset));
                let own = places.filter(|place| place.0 == member).map(|place| place.1);
                prop_assert!(own.eq(striping.share(member, &range)));
            }
        }
    }
}
