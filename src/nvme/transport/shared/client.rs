//! A connection to `nvm-ctl serve`.

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
    path::Path,
    time::Duration,
};

use nix::{
    sys::socket::{MsgFlags, getsockopt, recv, sockopt},
    unistd::geteuid,
};
use parking_lot::Mutex;

use super::{
    Board, Socket,
    protocol::{Answer, Failure, Reply, Request, ServerStatus, VERSION, Welcome},
};
use crate::{Error, Result, error};

/// For a request that needs nothing of the drive.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for an admin command to time out, and for the reset after it.
const TIMEOUT: Duration = Duration::from_secs(150);

fn unexpected() -> Error {
    error!(Controller, "the drive's server gave an answer that does not fit the request")
}

fn call(
    socket: &Socket,
    request: &Request,
    files: &[BorrowedFd<'_>],
) -> Result<(Answer, Vec<File>)> {
    // A server that refuses a connection says why, and closes it before we have sent anything.
    let _ = socket.send(request, files);
    let (reply, files) = socket.receive::<Reply>().map_err(|cause| {
        // A late reply would be taken for the next request's.
        let _ = socket.0.shutdown(Shutdown::Both);
        match cause.kind() {
            io::ErrorKind::WouldBlock => error!(Timeout, "the drive's server does not answer")
                .with_help("see whether `nvm-ctl serve` has been stopped"),
            io::ErrorKind::InvalidData => unexpected(),
            _ => Client::ended(),
        }
    })?;
    Ok((reply.map_err(Failure::into_error)?, files))
}

fn set_timeout(socket: &Socket, timeout: Duration) -> Result<()> {
    let (stream, timeout) = (&socket.0, Some(timeout));
    let set = stream.set_read_timeout(timeout).and_then(|()| stream.set_write_timeout(timeout));
    set.map_err(|cause| Error::os("cannot set a socket's timeout", cause))
}

/// `None` if no server is there.
fn greet(path: &Path) -> Result<Option<Socket>> {
    let what = || format!("cannot connect to {}", path.display());
    let socket = match UnixStream::connect(path) {
        Ok(stream) => Socket(stream),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied && path.exists() => {
            return Err(Error::os(what(), cause)
                .with_help("run as root, or as a member of the group in `nvm-ctl serve --group`"));
        }
        Err(_) => return Ok(None),
    };
    let server = getsockopt(&socket.0, sockopt::PeerCredentials);
    let uid = server.map_err(|cause| Error::os(what(), cause))?.uid();
    if uid != 0 && uid != geteuid().as_raw() {
        return Err(error!(Invalid, "{}: its server is neither root's nor ours", what()));
    }
    set_timeout(&socket, GREETING_TIMEOUT)?;
    call(&socket, &Request::Hello { version: VERSION }, &[]).map(|_| Some(socket))
}

/// A user of a shared drive. Dropping it has the server take back all that it holds.
pub struct Client {
    socket: Socket,
    /// Held from a request to its reply.
    turn: Mutex<()>,
    /// What it may do.
    pub welcome: Welcome,
    /// The state of its queues.
    pub board: Board,
}

impl Client {
    /// The error of a client whose drive no longer answers.
    pub fn ended() -> Error {
        error!(Controller, "the drive's server has ended, or has lost the drive")
            .with_help("close the drive, start `nvm-ctl serve` again, and then open it again")
    }

    /// Who holds what, if a server is at `path`.
    pub fn status(path: &Path) -> Result<Option<ServerStatus>> {
        let Some(socket) = greet(path)? else { return Ok(None) };
        match call(&socket, &Request::Status, &[])?.0 {
            Answer::Status(status) => Ok(Some(status)),
            _ => Err(unexpected()),
        }
    }

    /// Joins the server at `path`, if there is one. A PCIe drive comes with a file of the helper module.
    pub fn attach(path: &Path) -> Result<Option<(Self, Option<File>)>> {
        let Some(socket) = greet(path)? else { return Ok(None) };
        set_timeout(&socket, TIMEOUT)?;
        let (Answer::Welcome(welcome), files) = call(&socket, &Request::Attach, &[])? else {
            return Err(unexpected());
        };
        let mut files = files.into_iter();
        let board = Board::open(&files.next().ok_or_else(unexpected)?)?;
        Ok(Some((Self { socket, turn: Mutex::default(), welcome, board }, files.next())))
    }

    /// Makes a request.
    pub fn call(&self, request: &Request, files: &[BorrowedFd<'_>]) -> Result<Answer> {
        let _turn = self.turn.lock();
        call(&self.socket, request, files).map(|(answer, _)| answer)
    }

    /// The same for one whose answer is a number.
    pub fn number(&self, request: &Request, files: &[BorrowedFd<'_>]) -> Result<u64> {
        match self.call(request, files)? {
            Answer::Number(number) => Ok(number),
            _ => Err(unexpected()),
        }
    }

    /// Runs an admin command. Returns dword 0 and the status field.
    pub fn admin(&self, command: [u32; 16]) -> Result<(u32, u16)> {
        match self.call(&Request::Admin { command }, &[])? {
            Answer::Completed { result, status } => Ok((result, status)),
            _ => Err(unexpected()),
        }
    }

    /// An error if the connection has ended. It does not wait.
    pub fn check(&self) -> Result<()> {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        match recv(self.socket.0.as_raw_fd(), &mut [0], flags) {
            Ok(0) | Err(nix::Error::ECONNRESET) => Err(Self::ended()),
            _ => Ok(()),
        }
    }
}
