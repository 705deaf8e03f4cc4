//! nvm-cuda-bench, run as its users run it.

#[macro_use]
#[path = "../common/run.rs"]
mod run;

mod bad_input;
mod false_alarms;
mod faults;
mod files;
mod reports;
mod resources;
mod scopes;
mod sweeps;
mod writes;

const TOOL: &str = "nvm-cuda-bench";
