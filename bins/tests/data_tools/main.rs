//! The subcommands of nvm-ctl that work on a drive or a stripe, and its manuals.

#[macro_use]
#[path = "../common/run.rs"]
mod run;

mod guard;
mod inspect;
mod manuals;
mod messages;
mod outputs;
mod stripes;
mod transfer;

const TOOL: &str = "nvm-ctl";
