//! The admin queue pair, which runs one command at a time.

use std::time::Duration;

use super::{bringup::Registers, ring::Rings};
use crate::{
    Error, ErrorKind, Result,
    dma::{Contiguity, Length, Region},
    error,
    spec::{Command, IDENTIFY_BYTES, PAGE, Prps},
};

/// One page of commands: some controllers take only whole pages, and none needs more.
const ENTRIES: u32 = 64;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct AdminQueue {
    rings: Rings,
    page: Region,
    next_id: u16,
}

impl AdminQueue {
    pub fn allocate(registers: &Registers) -> Result<Self> {
        let page = registers.transport.allocate(Length(PAGE).padded(PAGE)?, Contiguity::Any)?;
        Ok(Self { rings: Rings::allocate(registers, 0, ENTRIES, ENTRIES, None)?, page, next_id: 0 })
    }

    /// Resets the controller and enables it with this queue.
    pub fn start(&mut self, registers: &Registers) -> Result<()> {
        registers.disable()?;
        self.rings.clear();
        let (sq, cq) = self.rings.addresses();
        registers.enable(sq, cq, ENTRIES)
    }

    /// Returns the command's result. After any error but [`ErrorKind::Command`] it may still be
    /// running, and the controller must be reset.
    pub fn run(&mut self, registers: &Registers, command: Command) -> Result<u32> {
        self.next_id = (self.next_id + 1) % 0x8000;
        self.rings.push(Command { id: self.next_id, ..command });
        self.rings.ring()?;
        let completion = self.rings.wait(registers, TIMEOUT, None)?;
        if completion.id != self.next_id {
            let id = completion.id;
            return Err(error!(
                Controller,
                "the controller completed admin command {id}, not ours"
            ));
        }
        if !completion.status.is_success() {
            let status = completion.status;
            return Err(Error::new(ErrorKind::Command(status), status.to_string()));
        }
        Ok(completion.result)
    }

    /// Runs a command that returns up to a page of data.
    pub fn fetch(
        &mut self,
        registers: &Registers,
        command: impl FnOnce(Prps) -> Command,
    ) -> Result<[u8; IDENTIFY_BYTES]> {
        // Behind an IOMMU a write can be dropped while its command succeeds.
        const POISON: u8 = 0xa5;
        self.page.memory.fill(0, PAGE, POISON);
        let prps = Prps { first: self.page.mapping.bus(0).0, second: 0 };
        self.run(registers, command(prps))?;
        let mut data = [0; IDENTIFY_BYTES];
        self.page.memory.read(0, &mut data);
        if data.iter().all(|&byte| byte == POISON) {
            return Err(error!(Controller, "the command succeeded, but no data arrived")
                .with_help("look for IOMMU faults in dmesg"));
        }
        Ok(data)
    }
}
