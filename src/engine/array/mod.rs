//! The host side of `nvm::Array`.

pub(super) mod cache;
mod owner;
#[rustfmt::skip]
pub mod sys;

pub use cache::ArrayCounts;
pub use owner::{Array, ArrayOptions};
