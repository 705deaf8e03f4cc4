//! A file or block device as the software controller's store.
//!
//! Each read takes the fastest way that is safe for its bytes: a copy from a mapping if they are
//! in the page cache, io_uring with `O_DIRECT` if not, and plain reads on a pool of threads where
//! either of those is refused.

mod allocation;
mod engine;
mod files;
mod job;
mod jobs;
mod joined;
mod lock;
mod mapped;
mod medium;
mod open;
mod pool;
mod probe;
mod residency;
mod session;
mod sigbus;
mod store;
mod sync;
mod uring;
mod version;
mod zones;

pub use engine::{Engine, PageCache};
pub use files::{Files, Reader, Visitor};
pub use joined::{FilePart, Joined};
pub use mapped::Mapped;
pub use medium::Interceptor;
pub use open::Backing;
pub use probe::ZONE;
pub(crate) use sigbus::stay_loaded;
pub use store::FileStore;
pub use version::{FileVersion, StrictVersion};
pub use zones::{FILL_THREADS, Zones};
