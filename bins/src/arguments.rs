//! Parsing a tool's command line, and what to say of one that was written for BaM.

use std::{env, process};

use clap::{ArgMatches, CommandFactory, FromArgMatches};

use crate::stderr::say;

/// The flags of BaM's `nvm-block-bench` that `nvm-cuda-bench` does not take, and what it has instead.
const BAM_FLAGS: [(&str, &str); 13] = [
    ("--n_ctrls", "--ctrl for each drive"),
    ("--reqs", "--chunks"),
    ("--page_size", "--io-size"),
    ("--num_queues", "--queues"),
    ("--queue_depth", "--depth"),
    ("--access_type", "--rw=read, write or mixed"),
    ("--ratio", "none: --rw=mixed is half of each"),
    ("--num_blks", "none: reads range from --offset to the end of the drive"),
    ("--blk_size", "none"),
    ("--ssd", "none"),
    ("--random=true", "--random"),
    ("--random=false", "none: that is the default"),
    ("--pages", "none; here it is the size of a request, in 4 KiB pages"),
];

/// A message, if the command line has a flag of BaM's that `tool` lacks.
fn advice_on_bam(tool: &clap::Command) -> Option<String> {
    let words: Vec<_> = env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let is_given = |flag: &str| {
        words.iter().any(|word| word == flag || word.split_once('=').unzip().0 == Some(flag))
    };
    let given: Vec<_> = BAM_FLAGS.iter().filter(|(flag, _)| is_given(flag)).collect();
    let is_ours = |flag: &str| tool.get_arguments().any(|it| it.get_long() == Some(&flag[2..]));
    let (first, _) = given.iter().find(|(flag, _)| !is_ours(flag))?;
    let rows: String = given.iter().map(|(flag, ours)| format!("\n  {flag:<15} {ours}")).collect();
    let help = "help: see \"From BaM\" in docs/migrating.md";
    Some(format!(
        "error: {first} is a flag of BaM's; nvm-cuda-bench has these instead{rows}\n{help}"
    ))
}

fn exit(error: clap::Error, tool: &clap::Command) -> ! {
    if !error.use_stderr() {
        error.exit();
    }
    say(advice_on_bam(tool).unwrap_or_else(|| error.to_string().trim_end().into()));
    process::exit(error.exit_code())
}

/// The flags, and the matches that they were made from. Bad usage ends the process.
pub fn parse<Cli: CommandFactory + FromArgMatches>() -> (Cli, ArgMatches) {
    let parsed = Cli::command().try_get_matches();
    let parsed = parsed.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    parsed.unwrap_or_else(|error| exit(error, &Cli::command()))
}
