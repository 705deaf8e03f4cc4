//! What the operating system says about this machine, and moving its drives between drivers.

mod address;
mod binding;
mod drives;
mod holders;
mod host;
mod machine;
mod namespaces;
mod pci;
pub mod preflight;
mod privilege;
mod topology;

pub use address::{PciAddress, PciId};
pub use binding::Move;
pub use drives::{Disk, HELPER_DRIVER, PciDrive, VFIO_DRIVER};
pub use holders::Holder;
pub use host::{available_cpus, available_memory, check_memory, cpu_model, kernel_release};
pub use machine::Machine;
pub use namespaces::NamespaceName;
pub use pci::{IommuDomain, PciDevice};
pub use topology::{Link, Route, Turn, link_ceiling, local_cpus};
