//! A drive's socket, and a thread for each connection.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::{
        fs::{DirBuilderExt, PermissionsExt, chown, symlink},
        net::{UnixListener, UnixStream},
    },
    path::PathBuf,
    sync::Arc,
    thread,
    time::Duration,
};

use nix::fcntl::{Flock, FlockArg};
use nvm_gpu::{
    Error, Result, error,
    internals::transport::shared::{Socket, protocol::Reply, socket_directory, socket_path},
};

use super::{Access, Session, SharedDrive};

const MOST_CONNECTIONS: usize = 256;
/// After a failure to accept, as when descriptors have run out.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// The right to serve under a name. Dropping it removes the socket.
pub struct Listener {
    /// The socket, and then its other names.
    paths: Vec<PathBuf>,
    _lock: Flock<File>,
}

/// `connections` has a further owner for each that is open.
fn start_session(
    drive: &Arc<SharedDrive>,
    access: Access,
    stream: UnixStream,
    connections: &Arc<()>,
) {
    let (socket, connection) = (Socket(stream), connections.clone());
    let has_room = Arc::strong_count(connections) <= MOST_CONNECTIONS + 1;
    let full = || error!(Unsupported, "its server has {MOST_CONNECTIONS} connections already");
    match access.admit(&socket.0).and_then(|peer| has_room.then_some(peer).ok_or_else(full)) {
        Ok(peer) => {
            let session = Session::new(drive, peer.pid() as u32, peer.uid());
            // With no thread the connection closes, and its client says so.
            let _ = thread::Builder::new().name("nvm-client".into()).spawn(move || {
                session.run(&socket);
                drop(connection);
            });
        }
        Err(error) => drop(socket.send(&Reply::Err(error.into()), &[])),
    }
}

impl Listener {
    /// Takes `name`, unless another server has it.
    pub fn claim(name: &str) -> Result<Self> {
        let (directory, path) = (socket_directory(), socket_path(name));
        let failed = |cause| {
            Error::os(format!("cannot make a socket in {}", directory.display()), cause)
                .with_help("run as root, or name another directory in NVM_SOCKETS")
        };
        DirBuilder::new().recursive(true).mode(0o755).create(&directory).map_err(failed)?;
        let lock = File::create(path.with_extension("lock")).map_err(failed)?;
        lock.set_permissions(Permissions::from_mode(0o600)).map_err(failed)?;
        let _lock = Flock::lock(lock, FlockArg::LockExclusiveNonblock).map_err(|_| {
            error!(Invalid, "{name} has a server already").with_help("`nvm-ctl list` shows it")
        })?;
        // A server that was killed has left its socket.
        let _ = fs::remove_file(&path);
        Ok(Self { paths: vec![path], _lock })
    }

    /// The names of exports that an earlier server of this drive has left. It removes their links.
    pub fn take_stale_exports(&self) -> Vec<String> {
        let links =
            fs::read_dir(socket_directory()).into_iter().flatten().flatten().map(|it| it.path());
        let is_ours = |link: &PathBuf| link.read_link().is_ok_and(|to| self.paths[0].ends_with(to));
        let stale = links.filter(is_ours).filter(|link| fs::remove_file(link).is_ok());
        stale.filter_map(|link| Some(link.file_stem()?.to_str()?.to_owned())).collect()
    }

    /// Serves `drive` from now on, on threads that end with the process.
    pub fn listen(&mut self, drive: &Arc<SharedDrive>, access: Access) -> Result<()> {
        let path = self.paths[0].clone();
        let mut bind = || {
            let listener = UnixListener::bind(&path)?;
            chown(&path, None, access.group.map(|group| group.as_raw()))?;
            let mode = if access.group.is_some() { 0o660 } else { 0o600 };
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
            if let Some(link) = drive.export.get().map(|export| socket_path(&export.disk)) {
                let _ = fs::remove_file(&link);
                symlink(path.file_name().unwrap_or_default(), &link)?;
                self.paths.push(link);
            }
            let (drive, connections) = (drive.clone(), Arc::default());
            thread::Builder::new().name("nvm-listener".into()).spawn(move || {
                for stream in listener.incoming() {
                    match stream {
                        Ok(stream) => start_session(&drive, access, stream, &connections),
                        Err(_) => thread::sleep(RETRY_AFTER),
                    }
                }
            })?;
            io::Result::Ok(())
        };
        bind().map_err(|cause| Error::os(format!("cannot listen on {}", path.display()), cause))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.paths.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}
