//! The admin queue pair, which runs one command at a time.

use std::time::Duration;

use super::{bringup::Registers, readiness, ring::Rings};
use crate::{
    Error, ErrorKind, Result, error,
    nvme::{
        dma::{Contiguity, DmaMemory, Length, Poison},
        spec::{Command, Completion, IDENTIFY_BYTES, PAGE, Prps, Status},
    },
};

/// One page of commands: some controllers take only whole pages, and none needs more.
const ENTRIES: u32 = 64;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct AdminQueue {
    /// A server has them, if the drive is shared.
    rings: Option<Rings>,
    page: DmaMemory,
    next_cid: u16,
}

impl AdminQueue {
    pub fn allocate(registers: &Registers) -> Result<Self> {
        let page = registers.transport.allocate(Length(PAGE).padded(PAGE)?, Contiguity::Any)?;
        let is_ours = registers.transport.server().is_none();
        let rings = is_ours.then(|| Rings::allocate(registers, 0, ENTRIES, ENTRIES, None));
        Ok(Self { rings: rings.transpose()?, page, next_cid: 0 })
    }

    /// Resets the controller and enables it with this queue.
    pub fn start(&mut self, registers: &Registers) -> Result<()> {
        let rings = self.rings.as_mut().expect("a client never starts its controller");
        registers.disable()?;
        rings.clear();
        let (sq, cq) = rings.addresses();
        registers.enable(sq, cq, ENTRIES)
    }

    /// Runs a command, whatever its status. After an error the controller must be reset.
    pub fn exchange(
        &mut self,
        registers: &Registers,
        command: Command,
        timeout: Duration,
    ) -> Result<Completion> {
        if let Some(server) = registers.transport.server() {
            let (result, status) = server.admin(zerocopy::transmute!(command))?;
            return Ok(Completion { result, cid: 0, status: Status::from_field(status) });
        }
        self.next_cid = (self.next_cid + 1) % 0x8000;
        let rings = self.rings.as_mut().expect("with no server they are ours");
        rings.exchange(registers, Command { cid: self.next_cid, ..command }, timeout.max(TIMEOUT))
    }

    /// Returns the command's result, once the drive is ready for it. After any error but
    /// [`ErrorKind::Command`] it may still be running, and the controller must be reset.
    pub fn run(&mut self, registers: &Registers, command: Command) -> Result<u32> {
        match readiness::retry(|| self.exchange(registers, command, TIMEOUT))? {
            Completion { result, status, .. } if status.is_success() => Ok(result),
            Completion { status, .. } => {
                Err(Error::new(ErrorKind::Command(status), status.to_string()))
            }
        }
    }

    /// Runs a command that returns up to a page of data.
    pub fn fetch(
        &mut self,
        registers: &Registers,
        command: impl FnOnce(Prps) -> Command,
    ) -> Result<[u8; IDENTIFY_BYTES]> {
        let poison = Poison::new(&*self.page.memory, 0, PAGE)?;
        let prps = Prps { first: self.page.mappings[0].bus(0).0, second: 0 };
        self.run(registers, command(prps))?;
        let data = poison.replaced(&*self.page.memory)?.and_then(|page| page.try_into().ok());
        data.ok_or_else(|| {
            error!(Controller, "the command succeeded, but no data arrived")
                .with_help("look for IOMMU faults in dmesg")
        })
    }
}
