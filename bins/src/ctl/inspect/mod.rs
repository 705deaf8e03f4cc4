//! `identify`, `smart` and `errors`: what a drive says of itself. JSON keys are nvme-cli's.

mod errors;
mod fields;
mod identify;
mod smart;

pub use errors::Errors;
pub use identify::Identify;
pub use smart::Smart;
