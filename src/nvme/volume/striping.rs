//! Striping (RAID 0): members take the bytes of a volume in turn, a unit each.

use std::ops::Range;

use crate::{Result, error, nvme::spec::PAGE, pattern::Origin, units::Bytes};

/// The path probe gives each member one lane of a warp, and a CPU request one bit of a mask.
pub const MOST_MEMBERS: usize = 32;
/// A kernel counts a unit's blocks in 32 bits.
const LARGEST_UNIT: u64 = 1 << 30;

/// Where a stripe keeps its bytes. Stored data depends on this, and `stripe.cuh` does the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Striping {
    /// The number of members.
    pub members: u64,
    /// The stripe unit: the consecutive bytes that one member holds.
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

    /// The inverse of `locate`: which of the stripe's bytes `member` holds.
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
