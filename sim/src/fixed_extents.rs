//! A file that is only a table of extents, over a drive with no file system and no server.

use std::sync::Arc;

use nvm_gpu::{
    Result,
    internals::{
        driver::Namespace,
        file::Version,
        volume::{ExtentMap, Extents, Member, Volume},
    },
};

struct Fixed(Namespace, Extents);

impl ExtentMap for Fixed {
    fn namespace(&self) -> &Namespace {
        &self.0
    }

    fn version(&self) -> Version {
        Version::default()
    }

    fn settled_version(&self) -> Version {
        Version::default()
    }

    fn extents(&self) -> Result<Extents> {
        Ok(self.1.clone())
    }
}

/// A volume of the size of `drive`, which GPU queues read through `extents` of it.
pub fn behind_extents(drive: &Volume, extents: Extents) -> Volume {
    let namespace = &drive.members()[0].namespace;
    let on_drive = Some(Ok(Arc::new(Fixed(namespace.clone(), extents)) as _));
    Member { on_drive, ..Member::of(namespace.clone()) }.into()
}
