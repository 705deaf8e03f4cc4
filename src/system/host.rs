//! The processors and memory that this process may use.

use std::{fs, path::Path, thread};

use crate::{Result, dma::Capacity, error, units::Bytes};

/// How many threads can run at once, within the CPU affinity and the cgroup's quota.
pub fn available_cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The value of the first line of `path` that starts with `key`.
pub(super) fn field(path: impl AsRef<Path>, key: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim_start_matches([':', ' ', '\t']).trim().to_owned())
}

/// The processor's name.
pub fn cpu_model() -> Option<String> {
    field("/proc/cpuinfo", "model name")
}

/// The kernel's version.
pub fn kernel_release() -> Option<String> {
    field("/proc/sys/kernel/osrelease", "")
}

/// The least room under the memory limit of this process's cgroup or of one above it. The page
/// cache does not count as used, since it gives way.
fn cgroup_room() -> Option<u64> {
    let number = |path: &Path, key| field(path, key)?.parse::<u64>().ok();
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let rooms = groups.lines().filter_map(|line| {
        let (root, limit, used) = match line.split(':').nth(1)? {
            "" => ("/sys/fs/cgroup", "memory.max", "anon "),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let group = Path::new(root).join(line.splitn(3, ':').nth(2)?.trim_start_matches('/'));
        let room = |group: &Path| {
            let used = number(&group.join("memory.stat"), used).unwrap_or(0);
            Some(number(&group.join(limit), "")?.saturating_sub(used))
        };
        group.ancestors().take_while(|group| group.starts_with(root)).filter_map(room).min()
    });
    rooms.min()
}

/// The bytes that can be allocated and touched without swapping or being killed.
pub fn available_memory() -> u64 {
    let machine = field("/proc/meminfo", "MemAvailable")
        .and_then(|value| value.trim_end_matches(" kB").parse::<u64>().ok())
        .map(|kib| kib << 10);
    machine.into_iter().chain(cgroup_room()).min().unwrap_or(u64::MAX)
}

/// Refuses an allocation that the kernel would grant now and kill us for later.
pub fn check_memory(wanted: Capacity) -> Result<()> {
    // Asking costs more than a small allocation does.
    let available = if wanted.bytes() < 16 << 20 { u64::MAX } else { available_memory() };
    if wanted.bytes() <= available {
        return Ok(());
    }
    let available = Bytes(available);
    Err(error!(OutOfMemory, "cannot allocate {wanted} of host memory: {available} is available"))
}
