//! The processors and memory that this process may use.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
};

use crate::{Result, error, nvme::dma::Capacity, units::Bytes};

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

/// A limit on this process's memory: the machine's, or a cgroup's.
pub struct MemoryLimit {
    /// The file that states it, which is the same file for all processes under the limit.
    pub file: PathBuf,
    /// The bytes left under it. The page cache does not count as used, since it gives way.
    pub room: u64,
}

/// The limits of the machine, of this process's cgroup, and of those above that.
pub fn memory_limits() -> Vec<MemoryLimit> {
    let number = |path: &Path, key| field(path, key)?.trim_end_matches(" kB").parse::<u64>().ok();
    let file = PathBuf::from("/proc/meminfo");
    let machine = number(&file, "MemAvailable").map(|kib| MemoryLimit { file, room: kib << 10 });
    let mut limits = Vec::from_iter(machine);
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, limit, used, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", own] => ("/sys/fs/cgroup", "memory.max", "anon ", own),
            [_, "memory", own] => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", own)
            }
            _ => continue,
        };
        let own = Path::new(root).join(own.trim_start_matches('/'));
        for group in own.ancestors().take_while(|group| group.starts_with(root)) {
            let file = group.join(limit);
            // Version 1 writes "no limit" as a huge number.
            if let Some(limit) = number(&file, "").filter(|&limit| limit < 1 << 62) {
                let used = number(&group.join("memory.stat"), used).unwrap_or(0);
                limits.push(MemoryLimit { file, room: limit.saturating_sub(used) });
            }
        }
    }
    limits
}

/// The bytes that can be allocated and touched without swapping or being killed.
pub fn available_memory() -> u64 {
    memory_limits().iter().map(|limit| limit.room).min().unwrap_or(u64::MAX)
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
