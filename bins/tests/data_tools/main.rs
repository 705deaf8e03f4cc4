//! The subcommands of nvm-ctl that work on one drive, and its manuals.

#[path = "../common/run.rs"]
mod run;

mod guard;
mod inspect;
mod manuals;
mod transfer;

const TOOL: &str = "nvm-ctl";
