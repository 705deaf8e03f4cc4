//! Headers that are read again only when their files may have changed.

use parking_lot::Mutex;

use crate::{
    Result,
    file::{Header, Stability, Version},
    format::Found,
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

/// What was last found at the start of a file. A program may open each of its tensors as a table.
#[derive(Default)]
pub struct ParsedHeader(Mutex<Option<(Version, Found)>>);

impl ParsedHeader {
    /// What `parse` finds in the file at `version`.
    pub fn at(&self, version: Version, parse: impl FnOnce() -> Result<Found>) -> Result<Found> {
        if let Some((known, found)) = &*self.0.lock()
            && *known == version
            && version.stability != Stability::Unstable
        {
            return Ok(found.clone());
        }
        let found = parse()?;
        *self.0.lock() = Some((version, found.clone()));
        Ok(found)
    }
}
