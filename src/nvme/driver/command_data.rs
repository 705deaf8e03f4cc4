//! The host memory of one command that runs alone, with its PRPs.

use zerocopy::IntoBytes;

use super::Controller;
use crate::{
    Result,
    nvme::{
        dma::{Contiguity, DmaMemory, Length, prp},
        spec::{PAGE, Prps},
    },
};

/// Zeroed data, and after it the PRP list.
pub struct CommandData {
    /// The data starts at its first byte.
    pub dma: DmaMemory,
    /// The command's data pointer, which is zero if it has no data.
    pub prps: Prps,
}

impl CommandData {
    /// For a command that moves exactly `bytes`.
    pub fn new(controller: &Controller, bytes: u64) -> Result<Self> {
        let list = bytes.next_multiple_of(PAGE);
        let capacity = Length(list + prp::list_bytes(bytes)).padded(PAGE)?;
        let dma = controller.transport().allocate(capacity, Contiguity::Any)?;
        let store =
            |at, entry: crate::nvme::dma::BusAddr| dma.memory.as_ref().write(at, entry.as_bytes());
        let prps = match bytes {
            0 => Prps::default(),
            _ => prp::build(&dma.mappings[0], 0, bytes, &dma.mappings[0], list, store),
        };
        Ok(Self { dma, prps })
    }

    /// The data pointer of a command that moves only its first `bytes`. All of it must be at most 2 MiB,
    /// so that its list is one page.
    pub fn prps_of(&self, bytes: u64) -> Prps {
        match bytes.div_ceil(PAGE) {
            0 => Prps::default(),
            1 => Prps { second: 0, ..self.prps },
            2 => Prps { second: self.dma.mappings[0].bus(PAGE).0, ..self.prps },
            _ => self.prps,
        }
    }
}
