//! The helper module, and this process's privileges and limits.

use nvm_gpu::internals::{
    system::{Capability, Machine},
    units::Bytes,
};

use super::Check;

/// The staged path's usual bounce pool, with room for its rings.
const ENOUGH_MEMLOCK: u64 = 256 << 20;

/// The choice that a file such as `none [integrity] confidentiality` marks.
fn selected(machine: &Machine, file: &str) -> Option<String> {
    Some(machine.read(file)?.split_once('[')?.1.split_once(']')?.0.to_owned())
}

fn helper_module(machine: &Machine) -> Check {
    const NAME: &str = "helper-module";
    if !machine.path("/sys/module/libnvm").exists() {
        let help = "for the direct path, run `make -C kmod`, then `scripts/insmod.sh ADDRESS`";
        return Check::warn(NAME, "libnvm.ko is not loaded", help);
    }
    if !machine.path("/sys/module/libnvm/parameters/unprivileged").exists() {
        let help = "run `rmmod libnvm`, then scripts/insmod.sh; libnvm's programs run on ours too";
        return Check::warn(NAME, "the libnvm.ko that is loaded is libnvm's own", help);
    }
    let version = machine.read("/sys/module/libnvm/version").unwrap_or_default();
    Check::ok(NAME, format!("libnvm.ko {version} is loaded"))
}

fn module_signing(machine: &Machine) -> Check {
    const NAME: &str = "module-signing";
    let lockdown = selected(machine, "/sys/kernel/security/lockdown");
    let enforced = machine.read("/sys/module/module/parameters/sig_enforce");
    let rule = match (lockdown.as_deref(), enforced.as_deref()) {
        (Some(mode), _) if mode != "none" => {
            format!("the kernel is locked down ({mode}), and loads only signed modules")
        }
        (_, Some("Y")) => "the kernel loads only signed modules".into(),
        (None, None) => return Check::skip(NAME, "the kernel shows no rule about signatures"),
        (None, _) => {
            return Check::ok(NAME, "signatures are not enforced; lockdown is not visible");
        }
        _ => return Check::ok(NAME, "the kernel loads unsigned modules"),
    };
    if machine.path("/sys/module/libnvm").exists() {
        return Check::ok(NAME, format!("{rule}; libnvm.ko is already in"));
    }
    Check::warn(
        NAME,
        rule,
        "sign libnvm.ko and enrol the key; see Secure Boot in docs/kernel-module.md",
    )
}

fn drive_privilege(machine: &Machine) -> Check {
    const NAME: &str = "drive-privilege";
    if machine.is_capable(Capability::SysRawio) {
        return Check::ok(NAME, "this process has CAP_SYS_RAWIO");
    }
    if machine.read("/sys/module/libnvm/parameters/unprivileged").as_deref() == Some("Y") {
        return Check::ok(NAME, "the helper module has unprivileged=1");
    }
    let help = "run as root, or load the module with unprivileged=1";
    Check::warn(NAME, "without CAP_SYS_RAWIO, the helper module opens no drive", help)
}

fn doorbell_privilege(machine: &Machine) -> Check {
    const NAME: &str = "doorbell-privilege";
    if machine.is_capable(Capability::SysAdmin) {
        return Check::ok(NAME, "this process has CAP_SYS_ADMIN");
    }
    if machine.may_map_peer_registers() {
        return Check::ok(NAME, "NVIDIA's driver has PeerMappingOverride=1");
    }
    Check::warn(
        NAME,
        "without CAP_SYS_ADMIN, a GPU may not ring a drive's doorbells, and a CPU thread relays them",
        "run as root, or load nvidia.ko with NVreg_RegistryDwords=\"PeerMappingOverride=1;\"",
    )
}

fn memlock(machine: &Machine) -> Check {
    const NAME: &str = "memlock";
    let Some(limit) = machine.memlock_limit() else { return Check::ok(NAME, "no limit") };
    let message = format!("the limit is {}", Bytes(limit));
    if !machine.memlock_binds() {
        return Check::ok(NAME, format!("{message}, and CAP_IPC_LOCK lifts it"));
    }
    if limit >= ENOUGH_MEMLOCK {
        return Check::ok(NAME, message);
    }
    let message =
        format!("{message}; a PCIe drive's staged path may need {}", Bytes(ENOUGH_MEMLOCK));
    Check::warn(NAME, message, "raise it with `ulimit -l unlimited`, or grant CAP_IPC_LOCK")
}

fn huge_pages(machine: &Machine) -> Check {
    const NAME: &str = "huge-pages";
    let transparent = selected(machine, "/sys/kernel/mm/transparent_hugepage/enabled");
    let reserved = machine.read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    match (transparent.filter(|mode| mode != "never"), reserved.filter(|count| count != "0")) {
        (Some(mode), _) => Check::ok(NAME, format!("transparent huge pages are on ({mode})")),
        (_, Some(count)) => Check::ok(NAME, format!("{count} reserved huge pages are free")),
        _ => Check::warn(
            NAME,
            "there are none, so without a translating IOMMU a host ring may hold only 64 commands",
            "run `sysctl vm.nr_hugepages=16`",
        ),
    }
}

/// The checks that are about no device.
pub fn check_host(machine: &Machine) -> Vec<Check> {
    let all =
        [helper_module, module_signing, drive_privilege, doorbell_privilege, memlock, huge_pages];
    all.iter().map(|check| check(machine)).collect()
}
