//! Finding an NVRTC that suits the GPU and its driver.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use super::Nvrtc;
use crate::{Result, error};

/// Names the library to use, and turns the search off.
const OVERRIDE: &str = "NVM_NVRTC";
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

fn children(directory: impl AsRef<Path>, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

fn toolkit_directories() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let roots = named
        .map(PathBuf::from)
        .chain(children("/usr/local", "cuda"))
        .chain(children("/opt", "cuda"));
    roots.flat_map(|root| [root.join("lib64"), root.join("lib")])
}

static PACKAGES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Says where pip's packages are, for a process that is a Python itself. The first call counts.
pub fn search_packages(directories: Vec<PathBuf>) {
    PACKAGES.get_or_init(|| directories);
}

fn ask_python() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print('\\n'.join(sys.path))"]).stdin(Stdio::null());
    let output = python.output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&output).lines().map(PathBuf::from).collect()
}

/// Only Python knows where its packages are. It is asked last, since that takes a process.
fn pip_directories() -> Vec<PathBuf> {
    let paths = PACKAGES.get().cloned().unwrap_or_else(ask_python);
    let packages = paths.iter().filter(|path| path.is_absolute());
    packages
        .flat_map(|path| ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|lib| path.join(lib)))
        .collect()
}

/// The best of a compiler's `targets` for a GPU of this architecture, which runs the code of every
/// earlier minor version of its own major one. A Tegra shares code with no other GPU.
pub fn target(targets: &[u32], architecture: u32) -> Option<u32> {
    const TEGRAS: [u32; 3] = [72, 87, 101];
    let is_shared = |it: u32| !TEGRAS.contains(&it) && !TEGRAS.contains(&architecture);
    let earlier = architecture / 10 * 10..architecture;
    let runs = |&it: &u32| it == architecture || earlier.contains(&it) && is_shared(it);
    targets.iter().copied().filter(runs).max()
}

fn suitable(path: &Path, architecture: u32, driver_major: u32) -> Result<Nvrtc> {
    let nvrtc = Nvrtc::load(path)?;
    let (major, minor) = nvrtc.version();
    let name = format!("NVRTC {major}.{minor} ({})", path.display());
    if major > driver_major {
        return Err(error!(Unsupported, "{name} is too new for this CUDA {driver_major} driver"));
    }
    if target(nvrtc.architectures(), architecture).is_none() {
        return Err(error!(Unsupported, "{name} does not compile for sm_{architecture}"));
    }
    Ok(nvrtc)
}

/// The first NVRTC whose code this GPU and driver can run.
pub fn find(architecture: u32, driver_major: u32) -> Result<Nvrtc> {
    if let Some(path) = env::var_os(OVERRIDE) {
        return suitable(Path::new(&path), architecture, driver_major)
            .map_err(|error| error.with_help(format!("correct or unset {OVERRIDE}")));
    }
    let installed = toolkit_directories()
        .chain(std::iter::once_with(pip_directories).flatten())
        .flat_map(|directory| NAMES.map(|name| directory.join(name)))
        .filter(|path| path.exists());
    let mut unsuitable = None;
    for path in NAMES.map(PathBuf::from).into_iter().chain(installed) {
        match suitable(&path, architecture, driver_major) {
            Ok(nvrtc) => return Ok(nvrtc),
            // A bare name that the loader does not know is not worth a mention.
            Err(error) if path.is_absolute() || error.message().starts_with("NVRTC") => {
                unsuitable.get_or_insert(error);
            }
            Err(_) => {}
        }
    }
    // CUDA 13 has dropped the GPUs before sm_75.
    let package = if driver_major >= 13 && architecture >= 75 {
        "nvidia-cuda-nvrtc"
    } else {
        "nvidia-cuda-nvrtc-cu12"
    };
    let error = unsuitable
        .unwrap_or_else(|| error!(Unsupported, "cannot find NVRTC, which compiles the kernels"));
    Err(error.with_help(format!(
        "run `pip install {package}`, install the CUDA toolkit, or set {OVERRIDE} to libnvrtc.so"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_the_compiler_does_not_list_gets_the_nearest_code_that_it_runs() {
        let found = [80, 89, 90, 103, 110].map(|gpu| target(&[75, 80, 86, 90, 100, 120], gpu));
        assert_eq!(found, [Some(80), Some(86), Some(90), Some(100), None]);
        let found = [87, 89, 101, 103, 72].map(|gpu| target(&[70, 86, 87, 100, 101], gpu));
        assert_eq!(found, [Some(87), Some(86), Some(101), Some(100), None]);
    }
}
