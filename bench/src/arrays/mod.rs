//! The rows that measure `nvm::Array`.

mod managed;
mod rates;
pub mod search;
mod setup;
#[rustfmt::skip]
mod sys;

use std::path::Path;

use nvm_gpu::Result;

pub use self::setup::RANDOM;
use crate::{load::Bench, results::Results};

/// The arrays and the graph have about a quarter of `size`.
pub fn measure(bench: &Bench, directory: &Path, size: u64, results: &mut Results) -> Result<()> {
    let bytes = 1 << (size.ilog2() - 2);
    results.array.extend(rates::hits(bench, bytes)?);
    results.array.extend(rates::misses(bench, directory, bytes)?);
    results.array.extend(search::rows(bench, directory, bytes)?);
    Ok(())
}
