//! The page-cache tier: zones of a file that are pinned where they lie, for kernels to read in place.

mod budget;
mod policy;
mod zone_set;

pub use policy::{Demand, PageTier};
pub use zone_set::{View, ZoneMap, changed_under_graph};
