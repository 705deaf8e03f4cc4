//! A transport to the NVMe controller of a QEMU that never boots. Its registers are reached through
//! the qtest protocol, and its RAM is a file that we map: an offset in that is a bus address.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::fd::AsRawFd,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use memmap2::MmapOptions;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nvm_gpu::{
    Result, error,
    internals::{
        dma::{BusAddr, Capacity, Contiguity, DmaMemory, HostMemory, Mapping, Peer},
        transport::{Doorbells, DriveKind, Transport},
    },
};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

const RAM_BYTES: u64 = 1 << 30;
const BAR0: u64 = 0xe000_0000;
const SLOT: u32 = 4;

pub struct Qemu {
    child: Child,
    pipes: Mutex<(ChildStdin, BufReader<ChildStdout>)>,
    ram: File,
    /// Memory is never reused, so a stale address cannot hit a live buffer.
    next_free: AtomicU64,
    trace: NamedTempFile,
}

impl Qemu {
    /// `controller` has more properties of the controller; `arguments` add its drives and namespaces.
    pub fn start(controller: &str, arguments: &[String]) -> Arc<Self> {
        let ram = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC).unwrap());
        ram.set_len(RAM_BYTES).unwrap();
        let ram_path = format!("/proc/{}/fd/{}", std::process::id(), ram.as_raw_fd());
        let trace = NamedTempFile::new().unwrap();
        let mut child =
            Command::new(env::var_os("NVM_TEST_QEMU").unwrap_or("qemu-system-x86_64".into()))
                .args("-machine q35,memory-backend=ram -m 1G -accel tcg -S -nodefaults".split(' '))
                .args(
                    "-display none -nic none -qtest stdio -qtest-log /dev/null -object".split(' '),
                )
                .arg(format!(
                    "memory-backend-file,id=ram,size={RAM_BYTES},share=on,mem-path={ram_path}"
                ))
                .args(["-trace", "pci_nvme_ub_*", "-trace", "pci_nvme_mmio_doorbell_sq", "-D"])
                .arg(trace.path())
                .args(["-device", &format!("nvme,serial=rig,addr={SLOT}{controller}")])
                .args(arguments)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .expect("QEMU should start; scripts/test.sh installs it");
        let pipes =
            Mutex::new((child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap())));
        // The first megabyte has holes for legacy devices.
        let qemu = Self { child, pipes, ram, next_free: AtomicU64::new(1 << 20), trace };
        qemu.configure(0x10, BAR0 as u32);
        qemu.configure(0x04, 0b110);
        Arc::new(qemu)
    }

    /// Returns the answer's value, if it has one.
    fn ask(&self, request: String) -> Option<u32> {
        let ((input, output), mut answer) = (&mut *self.pipes.lock(), String::new());
        input.write_all(format!("{request}\n").as_bytes()).unwrap();
        output.read_line(&mut answer).unwrap();
        let value =
            answer.trim().strip_prefix("OK").unwrap_or_else(|| panic!("{request}: '{answer}'"));
        Some(u64::from_str_radix(value.strip_prefix(" 0x")?, 16).unwrap() as u32)
    }

    fn configure(&self, register: u32, value: u32) {
        self.ask(format!("outl 0xcf8 {:#x}", 1 << 31 | SLOT << 11 | register));
        self.ask(format!("outl 0xcfc {value:#x}"));
    }

    fn traced(&self, event: &str) -> Vec<String> {
        let trace = fs::read_to_string(&self.trace).unwrap();
        trace.lines().filter(|line| line.contains(event)).map(String::from).collect()
    }

    /// What the controller has seen the host do that the specification leaves undefined.
    pub fn undefined_behaviour(&self) -> Vec<String> {
        self.traced("pci_nvme_ub_")
    }

    /// How often a submission doorbell has been rung.
    pub fn submissions(&self) -> usize {
        self.traced("pci_nvme_mmio_doorbell_sq").len()
    }
}

impl Transport for Qemu {
    fn kind(&self) -> DriveKind {
        DriveKind::Pcie
    }

    fn read32(&self, offset: u64) -> u32 {
        self.ask(format!("readl {:#x}", BAR0 + offset)).unwrap()
    }

    /// The system call that sends it orders our earlier stores.
    unsafe fn write32(&self, offset: u64, value: u32) {
        self.ask(format!("writel {:#x} {value:#x}", BAR0 + offset));
    }

    fn doorbells(&self) -> Doorbells {
        Doorbells::Relayed
    }

    fn allocate(&self, capacity: Capacity, _: Contiguity) -> Result<DmaMemory> {
        let bytes = capacity.bytes();
        let start = self.next_free.fetch_add(bytes + 4096, Ordering::Relaxed);
        assert!(start + bytes <= RAM_BYTES, "QEMU's RAM is used up");
        let map = MmapOptions::new().offset(start).len(bytes as usize).map_raw(&self.ram).unwrap();
        let pages = (start..start + bytes).step_by(4096).map(BusAddr).collect();
        Ok(DmaMemory {
            // SAFETY: the pages are QEMU's RAM, and are never handed out again.
            mappings: vec![unsafe { Mapping::new(pages, 12, Box::new(())) }],
            memory: Arc::new(HostMemory::from_map(map)),
        })
    }

    fn map_peer(&self, _: &Peer, _: Contiguity) -> Result<Mapping> {
        Err(error!(Unsupported, "QEMU reaches only its own RAM"))
    }

    fn stop_dma(&self) -> Result<()> {
        self.configure(0x04, 0b010);
        Ok(())
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
