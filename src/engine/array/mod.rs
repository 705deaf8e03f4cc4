//! The host side of `nvm::Array`.

pub mod cache;
pub mod sweep;
#[rustfmt::skip]
pub mod sys;

pub use cache::ArrayCounts;
pub use sweep::SWEEP;
