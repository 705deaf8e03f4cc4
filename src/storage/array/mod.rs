//! The host side of `nvm::Array`: its cache, and what keeps that true to the drive.

mod cache;
mod claims;
mod lender;
#[rustfmt::skip]
pub mod sys;

pub(super) use cache::Cache;
pub use cache::{ArrayShape, SMALLEST_LINE};
pub use claims::Claims;
pub use lender::{ArrayId, KEEPER, Lender};
