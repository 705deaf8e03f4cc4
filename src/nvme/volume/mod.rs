//! One address space over namespaces: opening it by name, and reading and writing it from the CPU.

mod connect;
mod cpu_queue;
mod exported;
mod extent_map;
mod host_io;
mod identity;
mod manifest;
mod open;
mod pipeline;
mod rows;
mod runs;
mod selection;
mod served;
mod space;
mod storage;
mod striping;
mod target;

pub use connect::{EmuGpuFactory, VolumeOptions, open_controller, own_controller};
pub use cpu_queue::CpuQueue;
pub use extent_map::{Blocks, ExtentMap, Extents};
pub use host_io::HostIo;
pub use manifest::Manifest;
pub use pipeline::Pipeline;
pub use rows::{Bounds, Rows, Shard};
pub use selection::{Indices, Ranges, Selection, Wanted, bad_index};
pub use space::{Extent, Member, Volume};
pub use storage::Storage;
pub use striping::{MOST_MEMBERS, Striping};
pub use target::Target;
