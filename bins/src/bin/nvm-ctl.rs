//! Lists, binds and checks NVMe drives.

fn main() -> std::process::ExitCode {
    nvm_gpu_tools::ctl::main()
}
