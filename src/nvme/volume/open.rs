//! Opening a volume by its name.

use super::{Manifest, Member, Striping, Target, Volume, VolumeOptions, identity};
use crate::Result;

impl Volume {
    /// Opens, resets and identifies its drives.
    pub fn open(target: &Target, options: &VolumeOptions) -> Result<Self> {
        match target {
            Target::Manifest(path) => Manifest::load(path)?.open(options),
            Target::Stripe(targets) => Self::open_stripe(targets, Striping::USUAL_UNIT, options),
            one => Member::open(one, options, 0, 1).map(Self::from),
        }
    }

    /// Opens each of `targets`, and stripes them in that order.
    pub fn open_stripe(targets: &[Target], unit: u64, options: &VolumeOptions) -> Result<Self> {
        let striping = Striping { members: targets.len() as u64, unit };
        striping.check()?;
        identity::check_distinct(targets)?;
        let open = |(index, target): (usize, &Target)| {
            let mut target = target.clone();
            if let Target::Emu(config) | Target::EmuGpu(config) = &mut target {
                config.origin = striping.origin(index);
            }
            Member::open(&target, options, index, targets.len())
        };
        let members = targets.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        identity::check_serials(&members)?;
        Self::striped(members, unit, None)
    }
}
