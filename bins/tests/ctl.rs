//! `nvm-ctl` on machines made of files. What needs a kernel is in `tests/guest/cases/`.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use nvm_gpu::internals::{
    cuda::DeviceInfo,
    queue::{PeerSupport, check_untranslated},
    system::{Machine, PciAddress},
};
use nvm_gpu_tools::machine::topology::narrowest_link;
use serde_json::{Value, json};
use tempfile::TempDir;

const DRIVE: &str = "0000:03:00.0";
const GPU: &str = "0000:04:00.0";
/// A root port, a switch's upstream port, and the downstream port of each.
const TO_DRIVE: &str = "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0";
const TO_GPU: &str = "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0";

struct Tree(TempDir);

struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Tree {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A Gen4 x4 drive with Linux's driver, under a Gen5 switch, and the helper module loaded.
    fn with_drive() -> Self {
        let tree = Self::empty();
        tree.device(TO_DRIVE, "0x010802", "0x144d");
        tree.link(DRIVE, 16, 4);
        tree.link("0000:02:00.0", 32, 4);
        tree.bind(DRIVE, "nvme");
        tree.set(DRIVE, "nvme/nvme0/model", "Test Drive   ");
        tree.set(DRIVE, "nvme/nvme0/serial", "S123");
        tree.set(DRIVE, "nvme/nvme0/nvme0c0n1/hidden", "1");
        tree.write("sys/block/nvme0n1/size", "4194304");
        tree.write("sys/block/nvme0n1/dev", "259:0");
        tree.write("sys/block/nvme0n1/nvme0n1p1/dev", "259:1");
        for node in ["nvme0", "nvme0n1", "nvme0n1p1"] {
            tree.write(&format!("dev/{node}"), "");
        }
        tree.write("sys/bus/pci/drivers/libnvm helper/unbind", "");
        tree.write("sys/bus/pci/drivers_probe", "");
        tree
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(path), content).unwrap();
    }

    fn set(&self, address: &str, attribute: &str, content: impl AsRef<[u8]>) {
        self.write(&format!("sys/bus/pci/devices/{address}/{attribute}"), content);
    }

    fn symlink(&self, target: impl AsRef<Path>, link: &str) {
        let _ = fs::remove_file(self.path(link));
        symlink(target, self.path(link)).unwrap();
    }

    /// A function and the bridges above it, all with Gen5 x16 links.
    fn device(&self, chain: &str, class: &str, vendor: &str) {
        let directory = self.path("sys/devices").join(chain);
        fs::create_dir_all(&directory).unwrap();
        for directory in directory.ancestors().take(chain.matches('/').count()) {
            let address = directory.file_name().unwrap().to_str().unwrap();
            self.symlink(directory, &format!("sys/bus/pci/devices/{address}"));
            self.set(address, "config", [0; 4096]);
            self.link(address, 32, 16);
        }
        let address = chain.rsplit('/').next().unwrap();
        for (name, value) in [("class", class), ("vendor", vendor), ("device", "0xa80a")] {
            self.set(address, name, value);
        }
        self.set(address, "driver_override", "(null)");
    }

    /// With three 64-bit BARs, as an H100 has.
    fn gpu(&self, chain: &str, bar1: u64) {
        self.device(chain, "0x030200", "0x10de");
        let bar = |bytes: u64| {
            format!("{:#x} {:#x} 0x14220c\n0x0 0x0 0x0\n", 1u64 << 44, (1 << 44) + bytes - 1)
        };
        self.set(
            chain.rsplit('/').next().unwrap(),
            "resource",
            [16 << 20, bar1, 32 << 20].map(bar).concat(),
        );
    }

    fn link(&self, address: &str, speed: u32, width: u32) {
        for which in ["current", "max"] {
            self.set(address, &format!("{which}_link_speed"), format!("{speed}.0 GT/s PCIe"));
            self.set(address, &format!("{which}_link_width"), width.to_string());
        }
    }

    fn bind(&self, address: &str, driver: &str) {
        self.write(&format!("sys/bus/pci/drivers/{driver}/unbind"), "");
        let directory = self.path(&format!("sys/bus/pci/drivers/{driver}"));
        self.symlink(directory, &format!("sys/bus/pci/devices/{address}/driver"));
    }

    fn iommu(&self, address: &str, group: u32, kind: &str) {
        self.write(&format!("sys/kernel/iommu_groups/{group}/type"), kind);
        let directory = self.path(&format!("sys/kernel/iommu_groups/{group}"));
        self.symlink(directory, &format!("sys/bus/pci/devices/{address}/iommu_group"));
    }

    /// Power management, and then the PCI Express capability with this Max Payload Size.
    fn max_payload(&self, address: &str, bytes: u32) {
        let mut config = [0; 4096];
        (config[0x34], config[0x40], config[0x41], config[0x70]) = (0x40, 0x01, 0x70, 0x10);
        config[0x78] = ((bytes / 128).ilog2() << 5) as u8 | 0x1f;
        self.set(address, "config", config);
    }

    /// With any real GPU hidden, so that the tree's is the one that is judged.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nvm-ctl"));
        command
            .args(arguments.split_whitespace())
            .env("NVM_TEST_ROOT", self.0.path())
            .env("CUDA_VISIBLE_DEVICES", "")
            .current_dir(self.0.path());
        command
    }

    fn run(&self, arguments: &str) -> Run {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Run { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    fn json(&self, arguments: &str, code: i32) -> Value {
        let run = self.run(&format!("{arguments} --json"));
        assert_eq!(run.code, code, "{}{}", run.stdout, run.stderr);
        serde_json::from_str(&run.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, code: i32, text: &str) {
        let run = self.run(arguments);
        assert!(run.code == code && run.stderr.contains(text), "{}: {}", run.code, run.stderr);
    }

    /// `doctor` has a check of this name and status, which says `text`.
    #[track_caller]
    fn finds(&self, name: &str, status: &str, text: &str) {
        let report = self.json("doctor", 0);
        let checks = report["checks"].as_array().unwrap().iter();
        let named: Vec<_> = checks.filter(|check| check["name"] == name).collect();
        let fits = |check: &&Value| check["status"] == status && check.to_string().contains(text);
        assert!(named.iter().any(fits), "{named:#?}");
    }
}

fn trial_statuses(report: &Value) -> String {
    let checks = report["checks"].as_array().unwrap();
    let reads = checks.iter().skip_while(|check| check["name"] != "host-read");
    reads.map(|check| check["status"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn bad_usage_exits_with_2_and_help_with_0() {
    let tree = Tree::empty();
    for arguments in
        ["", "frob", "bind", "unbind", "bind --driver=uio 03:00.0", "doctor --ctrl=emu:x=1"]
    {
        assert_eq!(tree.run(arguments).code, 2, "{arguments}");
    }
    assert!(tree.json("doctor --ctrl=emu:x=1", 2)["error"]["message"].is_string());
    assert_eq!(tree.run("doctor --help").code, 0);
}

#[test]
fn list_shows_drives_and_nothing_else() {
    assert_eq!(Tree::empty().json("list", 0), json!({ "schema": 1, "drives": [], "servers": [] }));
    let tree = Tree::with_drive();
    tree.gpu(TO_GPU, 1 << 28);
    let drive = json!({
        "address": DRIVE, "id": "144d:a80a", "driver": "nvme", "model": "Test Drive", "serial": "S123",
        "bytes": 2u64 << 30, "nodes": ["/dev/nvme0", "/dev/nvme0n1"], "holders": [],
    });
    assert_eq!(tree.json("list", 0)["drives"], json!([drive]));
    let row = "0000:03:00.0  nvme    Test Drive  S123    2 GiB  /dev/nvme0 /dev/nvme0n1";
    assert_eq!(tree.run("list").stdout.lines().nth(1), Some(row));
}

#[test]
fn bind_names_each_kind_of_holder_and_touches_nothing() {
    let holders = "sys/block/nvme0n1/nvme0n1p1/holders";
    type Use<'a> = (&'a dyn Fn(&Tree), &'a str);
    let uses: [Use<'_>; 8] = [
        (
            &|it| {
                it.write(
                    "proc/self/mountinfo",
                    "29 1 259:1 / /my\\040data rw shared:1 - ext4 /dev/root rw",
                )
            },
            "/dev/nvme0n1p1 is mounted on /my data",
        ),
        (
            &|it| it.write("proc/self/mountinfo", "29 1 0:33 /@ / rw - btrfs /dev/nvme0n1 rw"),
            "/dev/nvme0n1 is mounted on /",
        ),
        (
            &|it| it.write("proc/swaps", "Filename Type\n/dev/nvme0n1p1 partition"),
            "swapoff /dev/nvme0n1p1",
        ),
        (&|it| it.write(&format!("{holders}/md127/dev"), "9:127"), "part of md array md127"),
        (&|it| it.write(&format!("{holders}/dm-0/dm/name"), "crypt"), "device-mapper volume crypt"),
        (&|it| it.write("sys/block/loop3/loop/backing_file", "/dev/nvme0n1"), "part of /dev/loop3"),
        (&|it| it.symlink("/dev/ng0n1", "proc/42/fd/5"), "/dev/ng0n1 is open in process 42"),
        (&|it| it.set(DRIVE, "sriov_numvfs", "2"), "2 SR-IOV virtual functions"),
    ];
    for (prepare, text) in uses {
        let tree = Tree::with_drive();
        prepare(&tree);
        tree.fails("bind /dev/nvme0n1", 1, text);
        assert_eq!(fs::read(tree.path("sys/bus/pci/drivers/nvme/unbind")).unwrap(), b"");
        assert!(!tree.path("run").exists());
    }
}

#[test]
fn bind_refuses_what_it_cannot_do_or_cannot_check() {
    let tree = Tree::with_drive();
    tree.gpu(TO_GPU, 1 << 28);
    tree.fails("bind 09:00.0", 1, "there is no PCI device 0000:09:00.0");
    tree.fails("bind 04:00.0", 1, "not an NVMe controller");
    tree.fails("unbind /dev/sda", 1, "neither a PCI address nor");
    tree.fails("bind --driver=vfio-pci 03:00.0", 1, "VFIO needs an IOMMU");
    tree.iommu(DRIVE, 7, "DMA");
    tree.fails("bind --driver=vfio-pci 03:00.0", 1, "modprobe vfio-pci");
    fs::remove_file(tree.path("dev/nvme0n1")).unwrap();
    tree.fails("bind 03:00.0", 1, "cannot tell whether /dev/nvme0n1 is in use");
}

#[test]
fn a_drive_that_the_new_driver_does_not_take_is_left_as_it_was() {
    let tree = Tree::with_drive();
    tree.fails("bind 03:00.0", 1, "libnvm helper did not take it");
    let attribute = tree.path(&format!("sys/bus/pci/devices/{DRIVE}/driver_override"));
    assert_eq!(fs::read(attribute).unwrap(), b"\n");
    assert!(tree.run("unbind 03:00.0").stdout.contains("stays with nvme"));
}

#[test]
fn doctor_is_useful_with_no_gpu_and_no_drive() {
    let tree = Tree::empty();
    tree.finds("gpu", "warn", "there is no GPU");
    tree.finds("nvidia-driver", "warn", "none is loaded");
    tree.finds("drive", "warn", "no NVMe drive");
    tree.finds("helper-module", "warn", "insmod.sh");
    tree.finds("data-write", "skip", "no GPU");
    assert_eq!(tree.json("doctor", 0)["path"], Value::Null);
    tree.fails("doctor --gpu=0", 1, "failed: gpu");
}

#[test]
fn doctor_says_which_tier_serves_files_and_why() {
    for (gpu_is, words) in [
        ("", "in place where they are pinned (read-only registration 1,"),
        ("unpinnable", "cannot register read-only memory (read-only registration 0,"),
        ("confidential", "by list alone, since CPU simulator (no GPU) cannot register host memory"),
    ] {
        let tree = Tree::empty();
        let output =
            tree.command("doctor --gpu=cpu --json").env("NVM_TEST_GPU_IS", gpu_is).output();
        let report = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn doctor_tells_nvidias_drivers_apart() {
    let tree = Tree::empty();
    for (line, status, text) in [
        ("Open Kernel Module for x86_64  580.65.06  Release Build", "ok", "open driver 580.65.06"),
        (
            "Open Kernel Module for x86_64  545.29.06  Release Build",
            "warn",
            "open driver 545.29.06",
        ),
        ("x86_64 Kernel Module  570.86.15  Thu Jan 23 2025", "warn", "closed driver 570.86.15"),
    ] {
        tree.write(
            "proc/driver/nvidia/version",
            format!("NVRM version: NVIDIA UNIX {line}\nGCC version: 12.2.0"),
        );
        tree.finds("nvidia-driver", status, text);
    }
}

#[test]
fn doctor_reads_privileges_and_limits() {
    let tree = Tree::empty();
    tree.write(
        "proc/self/limits",
        "Max locked memory         8388608              8388608              bytes",
    );
    tree.write("proc/self/status", "CapEff:\t000001ffffffffff");
    tree.finds("memlock", "ok", "CAP_IPC_LOCK lifts it");
    tree.finds("doorbell-privilege", "ok", "CAP_SYS_ADMIN");

    tree.write("proc/self/uid_map", "0 1000 1");
    tree.finds("memlock", "warn", "8 MiB");
    tree.finds("drive-privilege", "warn", "CAP_SYS_RAWIO");
    tree.finds("doorbell-privilege", "warn", "PeerMappingOverride");
    tree.write("proc/driver/nvidia/params", "RegistryDwords: \"A=0; PeerMappingOverride=0x1;\"");
    tree.finds("doorbell-privilege", "ok", "PeerMappingOverride");

    tree.write("sys/kernel/security/lockdown", "none [integrity] confidentiality");
    tree.finds("module-signing", "warn", "locked down (integrity)");
    tree.write("sys/module/libnvm/parameters/num_ctrls", "64");
    tree.finds("helper-module", "warn", "libnvm's own");
}

#[test]
fn doctor_follows_a_route_through_a_switch() {
    let tree = Tree::with_drive();
    tree.gpu(TO_GPU, 128 << 30);
    tree.link("0000:02:00.0", 32, 4);
    tree.iommu(GPU, 1, "DMA-FQ");
    tree.iommu(DRIVE, 2, "identity");
    // An idle GPU, and a slow link above the switch, are no limit to this route.
    tree.set(GPU, "current_link_speed", "2.5 GT/s PCIe");
    tree.link("0000:00:01.0", 8, 4);
    tree.finds("route", "ok", "switch at 0000:01:00.0; 16 GT/s x4, at most 7.88 GB/s");
    tree.finds("link", "warn", "8 GT/s x4, at most 3.94 GB/s; it supports 16 GT/s x4");
    tree.finds("bar1", "ok", "128 GiB");
    tree.finds("iommu", "warn", "iommu=pt");
    tree.finds("iommu", "ok", "identity");
    tree.finds("acs", "ok", "no port");

    // Error reporting, and then ACS with request redirect on.
    let mut config = [0; 4096];
    config[0x100..0x104].copy_from_slice(&0x1481_0001u32.to_le_bytes());
    config[0x148..0x150].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, 0x04, 0]);
    tree.set("0000:02:00.0", "config", config);
    tree.finds("acs", "warn", "root complex at 0000:02:00.0");
    tree.set("0000:02:00.0", "config", [0; 64]);
    tree.finds("acs", "skip", "only root");
}

#[test]
fn doctor_warns_of_a_route_between_sockets_and_a_small_bar() {
    let tree = Tree::with_drive();
    tree.gpu("pci0000:80/0000:80:01.0/0000:81:00.0", 256 << 20);
    tree.set(DRIVE, "numa_node", "0");
    tree.set("0000:81:00.0", "numa_node", "1");
    tree.finds("route", "warn", "from NUMA node 0 to node 1");
    tree.finds("bar1", "warn", "256 MiB");
    tree.write("proc/cpuinfo", "flags\t: fpu hypervisor");
    tree.finds("iommu", "ok", "virtual machine");
}

#[test]
fn the_tree_says_which_peer_transfers_to_trust() {
    let support = |chain: &str, prepare: fn(&Tree)| {
        let tree = Tree::with_drive();
        tree.gpu(chain, 1 << 30);
        prepare(&tree);
        let find = |at| Machine::at(tree.0.path()).device(PciAddress::parse(at).unwrap()).unwrap();
        format!("{:?}", PeerSupport::between(&find(DRIVE), &find(GPU)))
    };
    let far = "pci0000:80/0000:80:01.0/0000:04:00.0";
    assert_eq!(support(TO_GPU, |_| {}), "Full");
    assert_eq!(support("pci0000:00/0000:00:02.0/0000:04:00.0", |_| {}), "SlowReads");
    assert!(support(far, |_| {}).starts_with("WritesOnly"));
    let across_sockets = support(far, |tree| {
        tree.set(DRIVE, "numa_node", "0");
        tree.set(GPU, "numa_node", "1");
    });
    assert!(across_sockets.starts_with("Unreliable") && across_sockets.contains("NUMA node 0"));
    let mismatched = support(TO_GPU, |tree| {
        tree.max_payload(GPU, 256);
        tree.max_payload(DRIVE, 256);
        tree.finds("max-payload", "ok", "256 bytes at both ends");
        tree.max_payload(DRIVE, 512);
        tree.finds("max-payload", "warn", "512 bytes, and the GPU's is 256");
    });
    assert!(mismatched.starts_with("Unreliable") && mismatched.contains("Max Payload Size"));
}

#[test]
fn a_gpu_may_ring_doorbells_only_if_it_is_known_to_be_untranslated() {
    let tree = Tree::empty();
    let usual = nvm_gpu_sim::Simulator::open().info().clone();
    let gpu = DeviceInfo { index: Some(0), pci_address: Some(GPU.into()), ..usual };
    let may_ring = || check_untranslated(&Machine::at(tree.0.path()), &gpu).is_ok();
    assert!(!may_ring());
    tree.gpu(TO_GPU, 1 << 30);
    assert!(may_ring());
    for kind in ["identity", "DMA", "DMA-FQ", "unmanaged", "unknown"] {
        tree.iommu(GPU, 1, kind);
        assert_eq!(may_ring(), kind == "identity", "{kind}");
    }
}

#[test]
fn a_device_knows_its_ceiling_and_its_cpus() {
    let tree = Tree::with_drive();
    tree.set(DRIVE, "local_cpulist", "0-2,8\n");
    let drive = Machine::at(tree.0.path()).device(PciAddress::parse(DRIVE).unwrap()).unwrap();
    assert_eq!(drive.local_cpus().unwrap(), [0, 1, 2, 8]);
    assert_eq!(narrowest_link(&drive).unwrap().bytes_per_second(), 7_876_923_076);
}

#[test]
fn doctor_tries_each_leg_of_a_software_controller() {
    let tree = Tree::empty();
    tree.write("file", [7; 4096]);
    for drive in ["emu", "emu:block=64K,dstrd=2", "emu-gpu", "file"] {
        let report = tree.json(&format!("doctor --gpu=cpu --ctrl={drive}"), 0);
        assert_eq!(trial_statuses(&report), "ok ok ok ok ok ok", "{drive}");
        assert_eq!(report["path"], "direct");
    }
}

/// The CPU's read is two commands, and each transfer is one more.
#[test]
fn doctor_blames_the_leg_whose_command_was_lost() {
    for (fault, statuses) in [
        ("lose=1", "fail skip skip skip skip skip"),
        ("drop=3", "ok fail ok ok ok ok"),
        ("lose=5", "ok ok ok fail ok ok"),
    ] {
        let report = Tree::empty().json(&format!("doctor --gpu=cpu --ctrl=emu:{fault}"), 1);
        assert_eq!(trial_statuses(&report), statuses, "{fault}");
    }
}

/// Each route's status in a soak of `drive`, and the report of the soak.
fn soak(drive: &str, code: i32) -> (String, Value) {
    let report = Tree::empty().json(&format!("doctor --gpu=cpu --ctrl={drive} --soak=400ms"), code);
    let routes = report["soak"]["routes"].as_array().unwrap();
    let statuses: Vec<_> = routes.iter().map(|route| route["status"].as_str().unwrap()).collect();
    (statuses.join(" "), report["soak"].clone())
}

#[test]
fn a_soak_measures_every_route_and_gives_options_that_work() {
    let (statuses, report) = soak("emu:size=8M", 0);
    assert_eq!(statuses, "ok ok ok ok");
    let points = report["routes"][0]["points"].as_array().unwrap();
    assert!(points.iter().all(|it| it["iops"].as_f64() > Some(0.0) && it["late"] == 0));
    assert_eq!([&points[0]["depth"], &points[points.len() - 1]["io_size"]], [1, 128 << 10]);
    let mut bench = Command::new(env!("CARGO_BIN_EXE_nvm-cuda-bench"));
    bench.args(["--gpu=cpu", "--verify"]).args(report["flags"].as_str().unwrap().split(' '));
    assert!(bench.output().unwrap().status.success());

    let tree = Tree::empty();
    tree.write("file", [7; 1000]);
    assert!(
        tree.run("doctor --gpu=cpu --ctrl=file --soak=10ms").stdout.contains("No route failed")
    );
    tree.fails("doctor --soak=1s", 2, "--ctrl");
}

#[test]
fn a_soak_tells_late_data_from_wrong_data() {
    let (statuses, report) = soak("emu:size=8M,lazy-data=1", 1);
    assert_eq!(statuses, "fail fail ok ok");
    let native = &report["routes"][0];
    assert!(native["late"].as_u64() > Some(0) && native["wrong"] == 0, "{native}");
    assert_eq!((&native["points"], &report["options"]["path"]), (&json!([]), &json!("staged")));

    let (statuses, report) = soak("emu:size=128K,lose=16", 1);
    assert_eq!((&statuses[..], &report["routes"][0]["wrong"]), ("fail ok ok ok", &json!(1)));
}
