//! nvm-latency-bench, and the reports of both benchmarks, run as their users run them.

#[macro_use]
#[path = "../common/run.rs"]
mod run;

mod bad_input;
mod data;
mod libnvm;
mod reports;
mod timing;

const TOOL: &str = "nvm-latency-bench";
