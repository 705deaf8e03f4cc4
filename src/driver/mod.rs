//! The NVMe driver: bring-up, admin commands, namespaces, stripes and the CPU queue pair.

mod admin;
mod bringup;
mod controller;
mod doorbell;
mod namespace;
mod pipeline;
mod queue;
mod queue_set;
mod quirks;
mod ring;
mod stripe;
mod stripe_pipeline;
mod stripe_queue;

pub use controller::Controller;
pub use namespace::Namespace;
pub use pipeline::Pipeline;
pub use queue::{PairOptions, QueuePair};
pub use queue_set::QueueSet;
pub use ring::{PeerRing, RingShape};
pub use stripe::{MOST_MEMBERS, SharedRegion, Striping};
pub use stripe_pipeline::StripePipeline;
pub use stripe_queue::StripeQueue;
