//! GPU threads read or write a drive, and report how fast.

fn main() -> std::process::ExitCode {
    nvm_gpu_tools::cuda_bench::main()
}
