//! Finding the server of a drive. A process has one connection to each, however often it opens the drive.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::Target;
use crate::{
    Result,
    nvme::{
        driver::Controller,
        soft::EmuConfig,
        transport::{
            PcieTransport, Transport,
            shared::{Client, ServedEmu, socket_path},
        },
    },
    system::Machine,
};

/// By process, since a forked child must not use its parent's, and by socket.
static CONNECTIONS: Mutex<BTreeMap<(u32, PathBuf), Weak<Controller>>> = Mutex::new(BTreeMap::new());

impl Target {
    /// The name of its server's socket, if it is a drive that can be served.
    pub fn socket_name(&self) -> Option<String> {
        match self {
            Self::Pci(address) => Some(address.to_string()),
            Self::Node(node) => Some(Machine::this().device_behind(node)?.address().to_string()),
            Self::Emu(_) => Some("emu".into()),
            _ => None,
        }
    }

    /// The target's controller, if a server has it. An `emu` with keys is always a new one.
    pub(super) fn served(&self) -> Result<Option<Arc<Controller>>> {
        match self {
            Self::Emu(config) if *config != EmuConfig::parse("")? => Ok(None),
            _ => self.socket_name().map_or(Ok(None), |name| attach(&name)),
        }
    }
}

/// The controller of the server whose socket has this name, if there is one.
pub(super) fn attach(name: &str) -> Result<Option<Arc<Controller>>> {
    let path = socket_path(name);
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    // An export's socket is a link to its drive's.
    let key = (process::id(), path.canonicalize().unwrap_or_else(|_| path.clone()));
    let is_connected =
        |it: &Arc<Controller>| it.transport().server().is_some_and(|it| it.check().is_ok());
    if let Some(known) = CONNECTIONS.lock().get(&key).and_then(Weak::upgrade).filter(is_connected) {
        return Ok(Some(known));
    }
    let attached =
        Client::attach(&path).map_err(|error| error.context(format!("cannot open {name}")))?;
    let Some((client, file)) = attached else { return Ok(None) };
    let drive = client.welcome.drive.clone();
    let transport: Arc<dyn Transport> = match file {
        Some(file) => PcieTransport::lent(file, client)?,
        None => Arc::new(ServedEmu(Arc::new(client))),
    };
    let controller = Controller::open(&drive, transport)?;
    CONNECTIONS.lock().insert(key, Arc::downgrade(&controller));
    Ok(Some(controller))
}
