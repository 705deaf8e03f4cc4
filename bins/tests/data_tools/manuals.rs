//! Man pages and completions, given to the programs that read them.

use std::process::Command;

use tempfile::TempDir;

use crate::run::{finish, run};

fn installed() -> TempDir {
    let share = TempDir::new().unwrap();
    run(&format!("manuals {}", share.path().display())).succeeded();
    share
}

fn shell(share: &TempDir, name: &str, script: &str) -> String {
    let mut command = Command::new(name);
    let ended = finish(command.args(["-c", script]).current_dir(share).env("HOME", share.path()))
        .succeeded();
    assert_eq!(ended.stderr, "", "{script}");
    ended.stdout
}

#[test]
fn man_finds_a_page_for_each_tool_and_subcommand() {
    let share = installed();
    for (page, word) in [
        ("nvm-cuda-bench", "--double-buffer"),
        ("nvm-latency-bench", "--iterations"),
        ("nvm-ctl", "nvm-ctl-doctor(1)"),
        ("nvm-ctl-write", "--force"),
    ] {
        let text =
            shell(&share, "sh", &format!("LC_ALL=C MANWIDTH=200 man -M \"$PWD/man\" {page}"));
        assert!(text.contains(word) && !text.contains("--segment"), "{text}");
    }
    run("manuals /dev/null").failed(1, "cannot write under /dev/null");
}

#[test]
fn shells_complete_flags_and_subcommands() {
    let share = installed();
    for (line, expected) in [
        ("nvm-cuda-bench --doub", "--double-buffer"),
        ("nvm-latency-bench --warm", "--warmup"),
        ("nvm-ctl iden", "identify"),
        ("nvm-ctl write --fo", "--force"),
    ] {
        let words: Vec<_> = line.split(' ').collect();
        let (tool, last) = (words[0], words.len() - 1);
        let bash = format!(
            "source bash-completion/completions/{tool}*; COMP_WORDS=({line}); COMP_CWORD={last}
             $(complete -p {tool} | sed 's/.*-F //') {} {}; echo ${{COMPREPLY[@]}}",
            words[last],
            words[last - 1]
        );
        assert_eq!(shell(&share, "bash", &bash).trim(), expected);
        let fish = format!("source fish/vendor_completions.d/{tool}.fish; complete -C '{line}'");
        assert!(shell(&share, "fish", &fish).starts_with(expected), "{line}");
        let zsh = format!(
            "zsh -n zsh/site-functions/_{tool} && fpath+=($PWD/zsh/site-functions) &&
             autoload compinit && compinit -uD && echo $_comps[{tool}]"
        );
        assert_eq!(shell(&share, "zsh", &zsh).trim(), format!("_{tool}"));
    }
}
