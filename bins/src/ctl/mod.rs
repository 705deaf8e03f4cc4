//! `nvm-ctl`. Each subcommand has a file with its flags and its `run`.

mod bind;
pub mod doctor;
mod drive_flags;
mod inspect;
mod list;
mod manuals;
mod print;
mod serve;
mod stripe;
mod transfer;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::{arguments, process};

/// Lists, binds, checks, reads and writes NVMe drives.
#[derive(Parser)]
#[command(name = "nvm-ctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show every NVMe drive, its driver, and what is using it
    List(list::List),
    /// Take drives that are not in use from their driver, for nvm-gpu
    Bind(bind::Bind),
    /// Give drives back to the driver that they had
    Unbind(bind::Unbind),
    /// Share drives among processes, and with --export, with Linux
    Serve(serve::Serve),
    /// Say whether this machine can do it, and if not, what to change
    Doctor(doctor::Doctor),
    /// Show what a controller says of itself and its namespaces
    Identify(inspect::Identify),
    /// Show a drive's temperature, wear and counters
    Smart(inspect::Smart),
    /// Show a drive's error log
    Errors(inspect::Errors),
    /// Copy bytes of a drive to a file
    Read(transfer::Read),
    /// Put a file on a drive, and flush it
    Write(transfer::Write),
    /// Write the test pattern, and flush it
    Fill(transfer::Fill),
    /// Check that a drive holds a file, or the test pattern
    Verify(transfer::Verify),
    /// Save a manifest of several drives, which --ctrl=stripe:FILE opens as one
    Stripe(stripe::Stripe),
    /// Install man pages and shell completions for all the tools
    Manuals(manuals::Manuals),
}

pub fn main() -> ExitCode {
    let (Cli { command }, _) = arguments::parse();
    process::main(|| match command {
        Command::List(list) => list.run(),
        Command::Bind(bind) => bind.run(),
        Command::Unbind(unbind) => unbind.run(),
        Command::Serve(serve) => serve.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Identify(identify) => identify.run(),
        Command::Smart(smart) => smart.run(),
        Command::Errors(errors) => errors.run(),
        Command::Read(read) => read.run(),
        Command::Write(write) => write.run(),
        Command::Fill(fill) => fill.run(),
        Command::Verify(verify) => verify.run(),
        Command::Stripe(stripe) => stripe.run(),
        Command::Manuals(manuals) => manuals.run(Cli::command()),
    })
}
