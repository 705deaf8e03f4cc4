//! The measurements behind `docs/performance.md`. This library exists for its binary and tests.

#![doc(hidden)]
#![allow(missing_docs)]

pub mod arrays;
pub mod baselines;
pub mod cpu;
pub mod files;
pub mod footprint;
pub mod kernels;
pub mod load;
pub mod queues;
pub mod render;
pub mod results;
