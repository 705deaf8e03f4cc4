//! Noticing that a file was saved again in another layout.

use std::ops::Range;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::{
    Result, error,
    file::StrictVersion,
    nvme::volume::{HostIo, Volume},
    wait,
};

/// The bytes that describe a table's rows.
pub struct Header {
    pub bytes: Range<u64>,
    digest: [u8; 32],
    /// The files' versions under which they are known to be the same.
    verified: Mutex<Vec<StrictVersion>>,
}

fn versions(volume: &Volume) -> Vec<StrictVersion> {
    volume.contents().filter_map(|files| files.strict_version()).collect()
}

fn digest(cpu: &Mutex<HostIo>, range: &Range<u64>) -> Result<[u8; 32]> {
    let (mut hasher, mut part) = (Sha256::new(), Vec::new());
    for offset in range.clone().step_by(1 << 20) {
        part.resize((range.end - offset).min(1 << 20) as usize, 0);
        wait::lock(cpu)?.read(offset, &mut part)?;
        hasher.update(&part);
    }
    Ok(hasher.finalize().into())
}

impl Header {
    /// Returns nothing for a drive that does not show when it has changed.
    pub fn new(volume: &Volume, cpu: &Mutex<HostIo>, bytes: Range<u64>) -> Result<Option<Self>> {
        volume.check_bytes(bytes.start, bytes.end.saturating_sub(bytes.start))?;
        let mut verified = versions(volume);
        if verified.is_empty() {
            return Ok(None);
        }
        verified.retain(StrictVersion::is_settled);
        Ok(Some(Self { digest: digest(cpu, &bytes)?, bytes, verified: Mutex::new(verified) }))
    }

    /// An error if they have changed. They are read only when a file has.
    pub fn check(&self, volume: &Volume, cpu: &Mutex<HostIo>) -> Result<()> {
        let mut now = versions(volume);
        if *self.verified.lock() == now {
            return Ok(());
        }
        now.retain(StrictVersion::is_settled);
        if digest(cpu, &self.bytes)? != self.digest {
            let name = volume.name();
            return Err(error!(Invalid, "{name} has been saved again, with another header")
                .with_help("open the table again"));
        }
        *self.verified.lock() = now;
        Ok(())
    }
}
