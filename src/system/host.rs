//! The processors and memory that this process may use.

use std::{fs, path::Path, thread};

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

/// The files of a memory cgroup, in one version of cgroups.
struct CgroupFiles {
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of what Linux can reclaim without swap. Shared memory and locked pages
    /// are not among it.
    reclaimable: &'static [&'static str],
}

const CGROUP_V1: CgroupFiles = CgroupFiles {
    root: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file ", "total_inactive_file "],
};

const CGROUP_V2: CgroupFiles = CgroupFiles {
    root: "/sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file ", "inactive_file ", "slab_reclaimable "],
};

fn number(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    field(path, key)?.trim_end_matches(" kB").parse().ok()
}

impl CgroupFiles {
    /// The bytes left under the limits of `group`, if it has any.
    fn room(&self, group: &Path) -> Option<u64> {
        let limits = self.limits.iter().filter_map(|file| number(group.join(file), ""));
        // Version 1 writes "no limit" as a huge number.
        let limit = limits.min().filter(|&limit| limit < 1 << 62)?;
        let sizes =
            self.reclaimable.iter().filter_map(|key| number(group.join("memory.stat"), key));
        let used = number(group.join(self.usage), "").unwrap_or(0).saturating_sub(sizes.sum());
        Some(limit.saturating_sub(used))
    }
}

/// The bytes that can be allocated and touched without swapping or being killed: on this machine, in this
/// process's cgroup, and in those above that. The page cache counts as free.
pub fn available_memory() -> u64 {
    let mut room = number("/proc/meminfo", "MemAvailable").map_or(u64::MAX, |kib| kib << 10);
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (files, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", own] => (CGROUP_V2, own),
            [_, "memory", own] => (CGROUP_V1, own),
            _ => continue,
        };
        let own = Path::new(files.root).join(own.trim_start_matches('/'));
        for group in own.ancestors().take_while(|group| group.starts_with(files.root)) {
            room = room.min(files.room(group).unwrap_or(u64::MAX));
        }
    }
    room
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

/// The size of the host's pages: 4 KiB on x86, and up to 64 KiB on Arm. NVMe's pages are always 4 KiB.
pub fn page_bytes() -> u64 {
    // SAFETY: it takes no pointer, and this name is always known.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_takes_room_and_the_lower_limit_counts() {
        let group = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(group.path().join(name), text).unwrap();
        write("memory.max", "max\n");
        write("memory.high", "max\n");
        write("memory.current", "700\n");
        write("memory.stat", "anon 100\nfile 600\nshmem 400\ninactive_file 150\nactive_file 50\n");
        assert_eq!(CGROUP_V2.room(group.path()), None);
        write("memory.max", "1000\n");
        assert_eq!(CGROUP_V2.room(group.path()), Some(500));
        write("memory.high", "800\n");
        assert_eq!(CGROUP_V2.room(group.path()), Some(300));
    }
}
