//! Files and block devices: their bytes, their versions, and their pages in the page cache.
//!
//! A [`FileSet`] is one file or many. The CPU uses it directly, through [`Reads`] and [`Writes`]. A
//! GPU's batches reach it through a [`ListServer`], and its commands through the software controller, whose
//! workers each have a [`Session`].
//!
//! Each read takes the fastest way that is safe for its bytes: a copy from a mapping if they are in
//! the page cache, and otherwise io_uring or a pool of threads.

mod allocation;
mod bulk;
mod copy;
mod cpu;
mod create;
mod descriptors;
mod engine;
mod extents;
mod header;
mod health;
mod job;
mod jobs;
mod layout;
mod lease;
mod list;
mod lock;
mod mapped;
mod mapping;
mod mappings;
mod open;
mod page_cache;
mod pins;
mod pool;
mod presence;
mod probe;
mod replace;
mod request;
mod residency;
mod run;
mod session;
mod set;
mod sigbus;
mod space;
mod spare_blocks;
mod stamp;
mod stores;
mod sync;
mod tracker;
mod uncached;
mod uring;
mod version;
mod warmer;
mod watch;

pub use bulk::{BulkReader, BulkSource};
pub use cpu::{Reads, Served, Writes, flush};
pub use create::set_length;
pub use engine::Engine;
pub use extents::{FileExtent, file_extents};
pub use header::Header;
#[cfg(feature = "internals")]
pub use health::Interceptor;
pub use health::stuck;
pub use layout::FilePart;
pub use list::{ListFailures, ListOptions, ListServer, OpenRing, sys as list_sys};
#[cfg(feature = "internals")]
pub use mapped::Mapped;
pub use open::OpenFile;
pub use page_cache::{Access, PageCache};
pub use pins::{PinnedView, Pinner, Pins, ZoneMap};
pub use probe::ZONE;
pub use replace::Replacement;
pub use request::{Action, Disk, Request, Segment, Tag};
pub use run::{Run, SharedRead, share_reads};
pub use session::Session;
pub use set::{FileOptions, FileSet, StrictGuard};
pub(crate) use sigbus::stay_loaded;
pub use space::{FileSpace, LocateInStripe};
pub use spare_blocks::SpareBlocks;
pub use version::{Change, Stability, Version};
pub use warmer::Warmer;
