//! `nvm-ctl serve`.

use std::{ffi::OsString, sync::Arc};

use clap::Args;
use nix::{errno::Errno, libc};
use nvm_gpu::{
    Error, ErrorKind, Result, error,
    internals::volume::{self, Target, VolumeOptions},
};
use sd_notify::NotifyState;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

use super::print::print;
use crate::{
    flags,
    progress::Progress,
    serve::{Access, Listener, SharedDrive, export::Export},
    stderr,
};

#[derive(Args)]
#[command(after_help = "\
A client can read and write the whole drive, whatever the permissions of the files on it. Without an \
IOMMU it can also have the drive reach all memory. Ctrl-C stops the server, unless an export is mounted.")]
pub struct Serve {
    /// A PCI address or /dev/libnvmN of the helper module, or for tests emu[:k=v,...]
    #[arg(required = true, value_name = "DRIVE")]
    drives: Vec<OsString>,

    /// Also give each drive to Linux as a block device, on which files are read by the direct path
    #[arg(long)]
    export: bool,

    /// The namespace to export
    #[arg(short, long, value_name = "ID", default_value = "1", requires = "export", value_parser = flags::positive::<u32>)]
    namespace: u32,

    /// Admit this group's members, and not only root
    #[arg(long, value_name = "GROUP")]
    group: Option<String>,

    /// How many clients get equal shares of the queue pairs
    #[arg(long, value_name = "COUNT", default_value = "8", value_parser = flags::positive::<u16>)]
    clients: u16,
}

/// The fields are dropped in the order in which a drive must stop.
struct Served {
    _listener: Listener,
    export: Option<Export>,
    drive: Arc<SharedDrive>,
}

/// When memory is short, Linux frees some by writing to the export. Each such write needs a lock that
/// clients' threads hold too, so those must not wait for I/O when they allocate or touch memory.
/// Threads that start later inherit this.
fn never_wait_for_writeback() -> Result<()> {
    const PR_SET_IO_FLUSHER: libc::c_int = 57;
    let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: it takes only integers.
    Errno::result(unsafe { libc::prctl(PR_SET_IO_FLUSHER, on, unused, unused, unused) })
        .map_err(|cause| Error::os("cannot mark the server as an I/O flusher", cause))?;
    // SAFETY: it takes only flags.
    Errno::result(unsafe {
        libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT)
    })
    .map_err(|cause| Error::os("cannot lock the server's memory", cause))?;
    Ok(())
}

impl Serve {
    fn start(&self, name: &OsString, access: Access) -> Result<Served> {
        let target = Target::parse(name)?;
        let Some(socket) = target.socket_name() else {
            return Err(error!(
                Usage,
                "cannot serve {}: it is no drive of the helper module",
                name.display()
            )
            .with_help(
                "see `nvm-ctl list`; processes can share a file or a block device with no server",
            ));
        };
        let _starting = Progress::new(&format!("starting to serve {socket}"), None, None);
        let mut listener = Listener::claim(&socket)?;
        let options = VolumeOptions { writable: true, ..VolumeOptions::default() };
        let drive = SharedDrive::new(volume::own_controller(&target, &options)?, self.clients)?;
        drive
            .controller
            .transport()
            .lend()
            .map_err(|it| it.context(format!("cannot serve {socket}")))?;
        let stale = listener.take_stale_exports();
        let export =
            self.export.then(|| Export::start(&drive, self.namespace, &stale)).transpose()?;
        if export.is_some() {
            never_wait_for_writeback()?;
        }
        listener.listen(&drive, access)?;
        let (pairs, share) = (drive.controller.queue_pairs(), drive.share());
        let node =
            export.as_ref().map(|it| format!(", exported as {}", it.node())).unwrap_or_default();
        print(format_args!(
            "serving {socket}: {pairs} queue pairs, {share} for each client{node}"
        ))?;
        Ok(Served { _listener: listener, export, drive })
    }

    pub fn run(&self) -> Result<()> {
        let signals = Signals::new([SIGINT, SIGTERM, SIGHUP]);
        let mut signals = signals.map_err(|cause| Error::os("cannot catch signals", cause))?;
        let access = Access::new(self.group.as_deref())?;
        let served =
            self.drives.iter().map(|name| self.start(name, access)).collect::<Result<Vec<_>>>()?;
        // It fails only if systemd has gone, and then nobody waits for it.
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        let exports = || served.iter().filter_map(|it| it.export.as_ref());
        let claims = loop {
            signals.forever().next();
            let _flushing = Progress::new("flushing the exports", None, None);
            match exports().map(Export::claim).collect::<Result<Vec<_>>>() {
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    stderr::say(format_args!("not stopping: {error}"));
                }
                claims => break claims,
            }
        };
        let _stopping = Progress::new("shutting the drives down", None, None);
        let controllers: Vec<_> = served.iter().map(|it| it.drive.controller.clone()).collect();
        drop(served);
        let stopped = controllers.iter().map(|controller| controller.shut_down());
        stopped.fold(claims.map(drop), Result::and)
    }
}
