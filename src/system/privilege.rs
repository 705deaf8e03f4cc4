//! What this process is allowed to do.

use super::Machine;

/// A capability, by its bit.
#[derive(Clone, Copy, Debug)]
pub enum Capability {
    /// `CAP_IPC_LOCK`, which lifts the memlock limit.
    IpcLock = 14,
    /// `CAP_SYS_RAWIO`, which the helper module asks for.
    SysRawio = 17,
    /// `CAP_SYS_ADMIN`, which NVIDIA's driver asks for before it maps another device's BAR.
    SysAdmin = 21,
}

impl Machine {
    /// Whether we have it where drivers look: root of a user namespace has none.
    pub fn is_capable(&self, capability: Capability) -> bool {
        let all_users = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
        let bits = self.field("/proc/self/status", "CapEff");
        let bits = bits.and_then(|bits| u64::from_str_radix(&bits, 16).ok()).unwrap_or(0);
        bits >> capability as u32 & 1 == 1 && self.read("/proc/self/uid_map").is_none_or(all_users)
    }

    /// Whether NVIDIA's driver lets this process map another device's BAR for a GPU.
    pub fn may_map_peer_registers(&self) -> bool {
        let keys = self.field("/proc/driver/nvidia/params", "RegistryDwords:").unwrap_or_default();
        let mut keys = keys.split(['"', ';']).map(|key| key.replace(' ', "").replace("0x", ""));
        self.is_capable(Capability::SysAdmin) || keys.any(|key| key == "PeerMappingOverride=1")
    }

    /// RLIMIT_MEMLOCK in bytes, if there is such a limit.
    pub fn memlock_limit(&self) -> Option<u64> {
        self.field("/proc/self/limits", "Max locked memory")?.split(' ').next()?.parse().ok()
    }

    /// Whether there is such a limit, and we are not exempt from it.
    pub fn memlock_binds(&self) -> bool {
        self.memlock_limit().is_some() && !self.is_capable(Capability::IpcLock)
    }
}
