//! Taking a controller from any state to disabled, to ready, and to shut down.

use std::{sync::Arc, thread, time::Duration};

use super::quirks::Quirks;
use crate::{
    ErrorKind, Result, error,
    nvme::{
        dma::BusAddr,
        spec::{
            PAGE,
            registers::{ACQ, AQA, ASQ, CAP, CC, CRTO, CSTS, Capabilities, GONE, cc, csts},
        },
        transport::{Transport, shared::Client},
    },
    units::Bytes,
    wait::Backoff,
};

const POWER_CYCLE: &str = "power-cycle the drive; if that does not help, it has failed";

/// A controller's registers, and what they say it can do.
pub struct Registers {
    pub transport: Arc<dyn Transport>,
    pub capabilities: Capabilities,
    pub quirks: Quirks,
    ready_timeout: Duration,
}

fn gone() -> crate::Error {
    error!(Controller, "the controller is gone: its registers read all ones")
        .with_help("check that the drive is seated and powered, and look for PCIe errors in dmesg")
}

impl Registers {
    /// Reads the capabilities, and refuses a controller that we cannot drive.
    pub fn new(transport: Arc<dyn Transport>) -> Result<Self> {
        let quirks = Quirks::of(transport.pci_id());
        if let Some(why) = quirks.refusal {
            return Err(error!(Unsupported, "the controller is not standard NVMe: {why}")
                .with_help("leave it with Linux's driver, and pass its block device"));
        }
        if transport.server().is_none() {
            thread::sleep(quirks.before_start);
        }
        // Two halves, low first, is the form that every controller takes.
        let (low, high) = (transport.read32(CAP), transport.read32(CAP + 4));
        if (low, high) == (GONE, GONE) {
            return Err(gone());
        }
        let mut capabilities = Capabilities::decode(u64::from(high) << 32 | u64::from(low));
        if let (1, Some(entries)) = (capabilities.max_entries, quirks.unreported_entries) {
            capabilities.max_entries = entries;
        }
        if !capabilities.nvm_commands {
            return Err(error!(Unsupported, "the controller lacks the NVM command set"));
        }
        if capabilities.min_page > PAGE {
            let page = Bytes(capabilities.min_page);
            return Err(error!(Unsupported, "the controller's smallest page is {page}, not 4 KiB"));
        }
        if capabilities.max_entries < 2 {
            return Err(error!(Controller, "the controller reports queues of one entry"));
        }
        let with_media = if capabilities.has_crto { transport.read32(CRTO) & 0xffff } else { 0 };
        let half_second = Duration::from_millis(500);
        let ready_timeout = capabilities.timeout.max(half_second * with_media.max(1));
        let registers = Self { transport, capabilities, quirks, ready_timeout };
        if registers.reachable_queues() == 0 {
            return Err(error!(Controller, "the controller's doorbells lie outside its BAR0"));
        }
        Ok(registers)
    }

    /// How many I/O queue pairs have their doorbells within the registers.
    pub fn reachable_queues(&self) -> u16 {
        let room = self.transport.register_bytes().saturating_sub(self.capabilities.sq_doorbell(1));
        (room / (2 * u64::from(self.capabilities.doorbell_stride))).try_into().unwrap_or(u16::MAX)
    }

    fn read(&self, offset: u64) -> Result<u32> {
        let of_server = || self.transport.server().map(|_| Client::ended());
        let value = Some(self.transport.read32(offset)).filter(|&value| value != GONE);
        value.ok_or_else(|| of_server().unwrap_or_else(gone))
    }

    fn write(&self, offset: u64, value: u32) {
        // SAFETY: the only memory that these registers name is the admin queue's, which its
        // controller keeps mapped until it has been reset.
        unsafe { self.transport.write32(offset, value) }
    }

    /// An error if the controller has failed or is gone.
    pub fn check_health(&self) -> Result<()> {
        if self.read(CSTS)? & csts::CFS != 0 {
            return Err(error!(Controller, "the controller reports a fatal status (CSTS.CFS)"));
        }
        Ok(())
    }

    /// Polls CSTS until `done` accepts it.
    fn wait(&self, what: &str, timeout: Duration, done: impl Fn(u32) -> bool) -> Result<u32> {
        let ended = || Some(self.read(CSTS)).filter(|status| status.clone().map_or(true, &done));
        Backoff::SLEEP.poll(timeout, ended).unwrap_or_else(|| {
            let status = self.read(CSTS)?;
            let message = format!("the controller did not {what} within {timeout:?}");
            Err(error!(Timeout, "{message} (CSTS {status:#x})").with_help(POWER_CYCLE))
        })
    }

    /// Resets the controller. On success it has forgotten every queue, and does no DMA.
    pub fn disable(&self) -> Result<()> {
        let config = self.read(CC)?;
        if config & cc::EN != 0 {
            // Clearing EN halfway through enabling is undefined. But for a controller that never
            // gets there, it is the only thing left to try.
            let _ = self.wait("start", self.ready_timeout, |s| s & (csts::RDY | csts::CFS) != 0);
        }
        self.write(CC, config & !(cc::EN | cc::SHN));
        if config & cc::EN != 0 {
            thread::sleep(self.quirks.after_disable);
        }
        self.wait("reset", self.ready_timeout, |status| status & csts::RDY == 0).map(drop)
    }

    /// Enables a disabled controller, with an admin queue pair of `entries` each.
    pub fn enable(&self, sq: BusAddr, cq: BusAddr, entries: u32) -> Result<()> {
        // Only now that it has forgotten its old queues may it reach memory.
        self.transport.allow_dma()?;
        self.write(AQA, (entries - 1) << 16 | (entries - 1));
        for (register, BusAddr(address)) in [(ASQ, sq), (ACQ, cq)] {
            self.write(register, address as u32);
            self.write(register + 4, (address >> 32) as u32);
        }
        // Some controllers want to be configured before they are enabled.
        self.write(CC, cc::STANDARD_ENTRIES);
        self.write(CC, cc::STANDARD_ENTRIES | cc::EN);
        self.wait("start", self.ready_timeout, |status| status & (csts::RDY | csts::CFS) != 0)?;
        self.check_health().map_err(|error| error.with_help(POWER_CYCLE))
    }

    /// Tells the controller that power may go, and waits until its cache is safe.
    pub fn shut_down(&self, promised: Duration) -> Result<()> {
        self.check_health()?;
        self.write(CC, self.read(CC)? & !cc::SHN | cc::SHN_NORMAL);
        let timeout = promised.clamp(Duration::from_secs(10), Duration::from_secs(60));
        let done = |status| status & csts::SHST == csts::SHST_DONE || status & csts::CFS != 0;
        match self.wait("shut down", timeout, done) {
            Err(error) if !(self.quirks.silent_shutdown && error.kind() == ErrorKind::Timeout) => {
                Err(error)
            }
            _ => self.check_health(),
        }
    }
}
