//! Which of NVIDIA's kernel drivers is loaded, and whether the helper module can call it.

use nvm_gpu::internals::system::Machine;

use super::Check;

const NAME: &str = "nvidia-driver";
const INSTALL: &str = "the direct path needs NVIDIA's open driver: 535.146.02 or later in the 535 \
                       series, or 550.40.07 or later";

/// Whether this release of the open driver has persistent pins, exported as the module needs them.
fn is_callable(version: &str) -> bool {
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    (vec![535, 146, 2]..vec![536]).contains(&numbers) || numbers >= vec![550, 40, 7]
}

/// Its version, and whether it is the open one, if that shows.
fn loaded(machine: &Machine) -> Option<(String, Option<bool>)> {
    if let Some(line) = machine.field("/proc/driver/nvidia/version", "NVRM version") {
        let is_version = |word: &&str| {
            word.contains('.') && word.split('.').all(|part| part.parse::<u32>().is_ok())
        };
        let version = line.split_whitespace().find(is_version).unwrap_or("of unknown version");
        return Some((version.into(), Some(line.contains("Open Kernel Module"))));
    }
    // Only the closed driver taints the kernel as proprietary.
    let open = machine.read("/sys/module/nvidia/taint").map(|flags| !flags.contains('P'));
    Some((machine.read("/sys/module/nvidia/version")?, open))
}

/// `cuda_works` tells a driver that is hidden from us from one that is missing.
pub fn check_nvidia_driver(machine: &Machine, cuda_works: bool) -> Check {
    match loaded(machine) {
        None if cuda_works => Check::skip(NAME, "CUDA works, but /proc and /sys hide its driver"),
        None => Check::warn(NAME, "none is loaded", INSTALL),
        Some((version, None)) => Check::skip(NAME, format!("{version}; its flavour is hidden")),
        Some((version, Some(false))) => Check::warn(
            NAME,
            format!("closed driver {version}, which the helper module cannot call"),
            INSTALL,
        ),
        Some((version, Some(true))) if !is_callable(&version) => Check::warn(
            NAME,
            format!("open driver {version}, whose nv-p2p cannot be used: only a dma-buf may work"),
            INSTALL,
        ),
        Some((version, Some(true))) => Check::ok(NAME, format!("open driver {version}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_releases_between_535_and_550_are_not_callable() {
        assert!(
            ["535.146.02", "535.261.03", "550.40.07", "580.65.06", "595.84"].map(is_callable)
                == [true; 5]
        );
        assert!(
            ["525.147.05", "535.129.03", "545.29.06", "550.40", ""].map(is_callable) == [false; 5]
        );
    }
}
