//! CPU threads read or write a drive, and report how long that takes.

fn main() -> std::process::ExitCode {
    nvm_gpu_tools::latency_bench::main()
}
