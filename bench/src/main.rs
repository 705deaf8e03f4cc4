//! Measures the figures of `docs/performance.md`, and writes them there. `scripts/bench.sh` runs it.

use std::{fs, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use clap::{Args, Parser, ValueEnum};
use nvm_gpu::{
    Error, Result, error,
    internals::{
        cuda::Device,
        system,
        units::{self, Bytes},
    },
};
use nvm_gpu_bench::{arrays, files, footprint, load::Bench, queues, render, results::Results};
use nvm_gpu_sim::{Simulator, emu_gpu};
use zerocopy::IntoBytes;

#[derive(Args)]
struct Setting {
    /// A CUDA index, or "cpu" to test the benchmark itself on the CPU simulator
    #[arg(long, default_value = "0")]
    gpu: String,
    /// The length of one run, at most 800ms
    #[arg(long, default_value = "200ms", value_parser = units::parse_time)]
    duration: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Table {
    Queue,
    File,
    Arrays,
}

#[derive(Parser)]
enum Cli {
    /// Measures every row, and prints JSON
    Measure {
        #[command(flatten)]
        setting: Setting,
        /// Where the test file goes; the uncached row measures this disk
        #[arg(long, default_value = "/var/tmp")]
        directory: PathBuf,
        /// The test file's size, at least 1M
        #[arg(long, default_value = "4G", value_parser = units::parse_size)]
        size: u64,
        /// The baseline of the uncached row
        #[arg(long, default_value = "fio")]
        fio: PathBuf,
        /// Measures this table, and leaves the others as they are; may be repeated
        #[arg(long, value_name = "TABLE")]
        only: Vec<Table>,
    },
    /// Searches a CSR file as the bfs example does, and saves the levels
    Search {
        #[command(flatten)]
        setting: Setting,
        graph: PathBuf,
        levels: PathBuf,
    },
    /// Writes such JSON into a page, as tables and plots
    Render { json: PathBuf, page: PathBuf },
    #[command(hide = true)]
    Footprint {
        #[command(flatten)]
        setting: Setting,
        ctrl: String,
    },
}

impl Setting {
    fn device(&self) -> Result<Arc<dyn Device>> {
        match self.gpu.parse() {
            Ok(index) => nvm_gpu_sim::open_gpu(index),
            Err(_) if self.gpu == "cpu" => Ok(Simulator::open()),
            Err(_) => Err(error!(Usage, "--gpu takes a CUDA index or \"cpu\", not {:?}", self.gpu)),
        }
    }
}

fn print(value: &impl serde::Serialize) {
    println!("{}", serde_json::to_string_pretty(value).expect("these have no maps"));
}

fn run(cli: Cli) -> Result<()> {
    match cli {
        Cli::Measure { setting, directory, size, fio, only } => {
            // The longest run takes five durations, and a kernel's clock has 32 bits.
            let durations = Duration::from_millis(1)..=Duration::from_millis(800);
            if !durations.contains(&setting.duration) || size < 1 << 20 {
                return Err(error!(
                    Usage,
                    "--duration is from 1ms to 800ms, and --size at least 1M"
                ));
            }
            let bench = Bench { device: setting.device()?, duration: setting.duration };
            let machine = format!(
                "{}; {} CPUs ({}); Linux {}. The file has {}.",
                bench.device.info().name,
                system::available_cpus(),
                system::cpu_model().unwrap_or_default(),
                system::kernel_release().unwrap_or_default().split('-').next().unwrap_or_default(),
                Bytes(size),
            );
            let mut results = Results { machine, ..Results::default() };
            let wanted = |table| only.is_empty() || only.contains(&table);
            if wanted(Table::Queue) {
                queues::measure(&bench, &mut results)?;
                eprintln!("{}\n\nOn emu-gpu:\n{}", results.machine, render::table(&results.queue));
            }
            if wanted(Table::File) {
                files::measure(&bench, &directory, size, &fio, &mut results)?;
                eprintln!("On a file:\n{}", render::table(&results.file));
            }
            if wanted(Table::Arrays) {
                arrays::measure(&bench, &directory, size, &mut results)?;
                eprintln!("Arrays:\n{}", render::table(&results.array));
            }
            print(&results);
        }
        Cli::Search { setting, graph, levels } => {
            let bench = Bench { device: setting.device()?, duration: setting.duration };
            let (found, _) =
                arrays::search::Search::open(&bench, &graph, u64::MAX)?.over_array()?;
            fs::write(&levels, found.as_bytes())
                .map_err(|cause| Error::os(format!("cannot write {}", levels.display()), cause))?;
        }
        Cli::Render { json, page } => {
            let name = json.display();
            let text =
                fs::read(&json).map_err(|cause| Error::os(format!("cannot read {name}"), cause))?;
            let results = serde_json::from_slice(&text)
                .map_err(|why| error!(Invalid, "{name} holds no results: {why}"))?;
            render::into_page(&results, &page)?;
        }
        Cli::Footprint { setting, ctrl } => {
            print(&footprint::of_self(|| setting.device(), &ctrl, setting.duration)?);
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    // SAFETY: there is no other thread yet. Each of a stripe's eight controllers needs a connection.
    unsafe { std::env::set_var(emu_gpu::CONNECTIONS, "32") };
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
