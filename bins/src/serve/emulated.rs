//! A client's memory on the bus of an `emu`, which has no helper module to put it there.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use nvm_gpu::{
    Result, error,
    internals::{
        dma::{Contiguity, HostMemory, Length, Mapping},
        spec::PAGE,
        transport::Transport,
    },
};

/// What one client may have of the controller's 1024 mappings, and the size of each.
const MOST_MAPPINGS: usize = 100;
const MOST_BYTES: u64 = 2 << 30;

/// By bus address.
#[derive(Default)]
pub struct Mappings(BTreeMap<u64, Mapping>);

impl Mappings {
    /// Returns the bus address of the file's first byte. The others follow it.
    pub fn map(&mut self, transport: &dyn Transport, file: Option<&File>) -> Result<u64> {
        let file = file.ok_or_else(|| error!(Usage, "there is no memory to map"))?;
        let memory = Arc::new(HostMemory::of_shared(file)?);
        let bytes = memory.bytes();
        if self.0.len() == MOST_MAPPINGS || bytes > MOST_BYTES {
            return Err(error!(
                OutOfMemory,
                "a shared emu maps {MOST_MAPPINGS} buffers of 2 GiB at most"
            ));
        }
        if bytes == 0 || !bytes.is_multiple_of(PAGE) {
            return Err(error!(Usage, "{bytes} bytes are not whole pages"));
        }
        let mapping =
            transport.map_host(&memory, Length(bytes).padded(PAGE)?, Contiguity::Wanted)?;
        let address = mapping.bus(0).0;
        self.0.insert(address, mapping);
        Ok(address)
    }

    pub fn unmap(&mut self, address: u64) -> Result<()> {
        self.0.remove(&address).map(drop).ok_or_else(|| error!(Usage, "that is not this client's"))
    }
}
