//! Writes a Graph500 Kronecker graph of 2^SCALE vertices, for the `bfs` example.

mod graph;

use std::{env, error::Error, process::ExitCode};

const USAGE: &str = "usage: kronecker FILE SCALE [SEED], with a SCALE from 1 to 31";

fn run(arguments: &[String]) -> Result<(), Box<dyn Error>> {
    let ([path, scale] | [path, scale, _]) = arguments else { return Err(USAGE.into()) };
    let scale = scale.parse().ok().filter(|scale| (1..=31).contains(scale)).ok_or(USAGE)?;
    let seed = arguments.get(2).map_or(Ok(1), |seed| seed.parse()).map_err(|_| USAGE)?;
    let edges = graph::write(path.as_ref(), scale, seed)
        .map_err(|cause| format!("cannot write {path}: {cause}"))?;
    println!("{} vertices, {edges} edges", 1u64 << scale);
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&env::args().skip(1).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
