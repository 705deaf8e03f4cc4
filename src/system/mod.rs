//! What the operating system says about this machine.

mod address;
mod block_device;
mod drives;
mod host;
mod machine;
mod namespaces;
mod pci;
mod privilege;
mod signals;
mod sysfs;
mod topology;

pub use address::{PciAddress, PciId};
pub use drives::{Disk, HELPER_DRIVER, PciDrive, VFIO_DRIVER};
pub use host::{
    available_cpus, available_memory, check_memory, cpu_model, kernel_release, page_bytes,
};
pub use machine::Machine;
pub use namespaces::NamespaceName;
pub use pci::{IommuDomain, PciDevice};
pub use privilege::Capability;
pub use signals::block_file_size_signal;
pub use sysfs::{names, read};
pub use topology::Turn;
