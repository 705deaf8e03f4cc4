//! Proving a route with a read: a mapping that succeeds shows nothing.

use std::time::Duration;

use super::{GpuQueues, sys};
use crate::{
    Result,
    cuda::{Grid, Kernel, Program},
    error,
    nvme::dma::{Length, Poison},
};

/// The kernel that reads one block of each member.
pub const PROBE: Program = crate::program!(nvm_probe, "", "probe.cu", ["probe.h"]);

/// A route that does not work should not cost a long timeout.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

impl GpuQueues {
    /// Reads each member's first block, and if it `checks_data`, sees that that arrives.
    pub(super) fn probe(
        &mut self,
        kernel: &Kernel<sys::nvm_probe_params>,
        checks_data: bool,
    ) -> Result<()> {
        let (block, usual) = (self.volume.block_bytes(), self.descriptor);
        let buffer = self.buffer(Length(block * u64::from(usual.members)))?;
        let poison = |member: u32| {
            let poison = Poison::new(buffer.memory(), block * u64::from(member), block)?;
            // A member's first command gets the first CID of its first queue.
            let slot = u64::from(member * usual.cids) << (usual.command_shift + usual.block_shift);
            self.memory
                .bounce()
                .map_or(Ok(()), |bounce| poison.copy_to(bounce, slot))
                .map(|()| poison)
        };
        let poisons = (0..usual.members).map(poison).collect::<Result<Vec<_>>>()?;
        if self.volume.crosses_pcie() {
            self.descriptor.timeout_ns = usual.timeout_ns.min(PROBE_TIMEOUT.as_nanos() as u64);
        }
        // A file's first block may be a hole, which would prove nothing.
        self.descriptor.flags &= !(sys::NVM_FLAG_POISON | sys::NVM_FLAG_MAPPED);
        let params = sys::nvm_probe_params { drive: self.descriptor, buffer: buffer.descriptor() };
        // SAFETY: this is the kernel's structure, and it names only these queues and `buffer`.
        let ran = unsafe { self.run(kernel, Grid::covering(usual.members), &params) };
        self.descriptor = usual;
        ran.map_err(|error| error.context("the first read"))?;
        for (poison, member) in poisons.iter().zip(self.volume.members()) {
            if checks_data && poison.replaced(buffer.memory())?.is_none() {
                let name = member.namespace.name();
                return Err(error!(
                    Controller,
                    "the first read of {name} succeeded, but its data did not arrive"
                )
                .with_help("look for IOMMU faults in dmesg"));
            }
        }
        self.may_lose_transfers = false;
        Ok(())
    }
}
