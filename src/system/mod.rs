//! What the operating system says about this machine.

mod host;

pub use host::{available_cpus, available_memory, check_memory, cpu_model, kernel_release};
