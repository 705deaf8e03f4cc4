//! A table's header, which is read again only when its files may have changed.

use parking_lot::Mutex;

use crate::{
    Result,
    file::{Header, Stability, Version},
    nvme::volume::Storage,
};

pub struct TableHeader {
    pub header: Header,
    /// The version at which the header was last found unchanged.
    verified: Mutex<Option<Version>>,
}

impl TableHeader {
    pub fn new(header: Header) -> Self {
        Self { header, verified: Mutex::default() }
    }

    /// An error if `storage`, at `version`, has another header.
    pub fn check(&self, storage: &Storage, version: Version) -> Result<()> {
        if version.stability != Stability::Unstable && *self.verified.lock() == Some(version) {
            return Ok(());
        }
        self.header.check(storage.name(), |offset, data| storage.read(offset, data))?;
        *self.verified.lock() = Some(version);
        Ok(())
    }
}
