//! `nvm-ctl manuals`: man pages and shell completions of every tool, made from their flags.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use clap::{Args, Command, CommandFactory};
use clap_complete::{Generator, Shell};
use nvm_gpu::{Error, Result};

use crate::{cuda_bench, latency_bench};

#[derive(Args)]
pub struct Manuals {
    /// Where to put them, such as ~/.local/share or /usr/local/share
    #[arg(value_name = "DIRECTORY")]
    share: PathBuf,
}

fn install(share: &Path, mut tool: Command) -> io::Result<()> {
    let directory = |path| fs::create_dir_all(share.join(path)).map(|()| share.join(path));
    let name = tool.get_name().to_owned();
    clap_mangen::generate_to(tool.clone(), directory("man/man1")?)?;
    let shells = [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Zsh, "zsh/site-functions"),
        (Shell::Fish, "fish/vendor_completions.d"),
    ];
    for (shell, path) in shells {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut tool, &name, &mut script);
        // For bash, clap_complete 4.6 takes a hyphen in a tool's name for the start of a subcommand.
        let script = String::from_utf8_lossy(&script)
            .replace(&name.replace('-', "__subcmd__"), &name.replace('-', "__"));
        fs::write(directory(path)?.join(shell.file_name(&name)), script)?;
    }
    Ok(())
}

impl Manuals {
    pub fn run(&self, ctl: Command) -> Result<()> {
        let tools = [cuda_bench::Cli::command(), latency_bench::Cli::command(), ctl];
        let installed = tools.into_iter().try_for_each(|tool| install(&self.share, tool));
        installed.map_err(|cause| {
            Error::os(format!("cannot write under {}", self.share.display()), cause)
        })
    }
}
