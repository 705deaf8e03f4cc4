//! A namespace as a block device of Linux's, through ublk.

#[cfg(feature = "export")]
mod ublk;

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::OpenOptionsExt,
    sync::Arc,
    thread::JoinHandle,
};

use nvm_gpu::{Error, Result, error, internals::transport::shared::protocol};

use super::{SharedDrive, block_io::BlockIo};

/// libublk needs libclang to build, which the other tools do without.
#[cfg(not(feature = "export"))]
mod ublk {
    use super::*;

    pub fn start(_: BlockIo) -> Result<(u32, JoinHandle<()>)> {
        Err(error!(Unsupported, "this nvm-ctl was built without ublk")
            .with_help("install libclang, and build it with `--features export`"))
    }

    pub fn stop(_: u32) {}

    pub fn remove_if_dead(_: u32) {}
}

const PREFIX: &str = "ublkb";

/// Dropping it removes the device, whoever uses it.
pub struct Export {
    id: u32,
    thread: Option<JoinHandle<()>>,
}

impl Export {
    /// `stale` names the devices that earlier servers of the drive have left.
    pub fn start(drive: &Arc<SharedDrive>, namespace: u32, stale: &[String]) -> Result<Self> {
        let ids = stale.iter().filter_map(|disk| disk.strip_prefix(PREFIX)?.parse().ok());
        ids.for_each(ublk::remove_if_dead);
        let started = BlockIo::new(drive, namespace).and_then(ublk::start);
        let (id, thread) = started
            .map_err(|error| error.context(format!("cannot export {}", drive.controller.name())))?;
        drive.export.get_or_init(|| protocol::Export { disk: format!("{PREFIX}{id}"), namespace });
        Ok(Self { id, thread: Some(thread) })
    }

    pub fn node(&self) -> String {
        format!("/dev/{PREFIX}{}", self.id)
    }

    /// Keeps anything from being mounted on it, and writes its cache out. It fails if it is in use.
    pub fn claim(&self) -> Result<File> {
        let node = self.node();
        let claimed = OpenOptions::new().read(true).custom_flags(nix::libc::O_EXCL).open(&node);
        claimed.and_then(|file| file.sync_all().map(|()| file)).map_err(|cause| {
            match cause.kind() {
                io::ErrorKind::ResourceBusy => {
                    error!(Invalid, "{node} is mounted, or held by LVM, md or swap")
                        .with_help("unmount it, and then stop the server again")
                }
                _ => Error::os(format!("cannot flush {node}"), cause),
            }
        })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        ublk::stop(self.id);
        self.thread.take().map(JoinHandle::join);
    }
}
