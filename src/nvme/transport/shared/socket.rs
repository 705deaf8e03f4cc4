//! A server's Unix socket. A message is its length in four bytes, and then JSON; descriptors come with
//! the length.

use std::{
    env,
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read},
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
};

use nix::{
    errno::Errno,
    sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
};
use serde::{Serialize, de::DeserializeOwned};

use super::protocol::MOST_BYTES;

/// The most descriptors that Linux passes at once. With room for all, none is received unseen.
const SCM_MAX_FD: usize = 253;

/// Where servers have their sockets.
pub fn socket_directory() -> PathBuf {
    env::var_os("NVM_SOCKETS").filter(|it| !it.is_empty()).unwrap_or("/run/nvm-gpu".into()).into()
}

/// The socket of the server of a PCI address, of `emu`, or of an export such as `ublkb0`.
pub fn socket_path(drive: &str) -> PathBuf {
    socket_directory().join(format!("{drive}.sock"))
}

/// Either end of a connection.
pub struct Socket(pub UnixStream);

fn restarting<T>(mut call: impl FnMut() -> nix::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return Ok(result?),
        }
    }
}

impl Socket {
    /// Sends one message.
    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        let frame = [&(text.len() as u32).to_le_bytes(), &text[..]].concat();
        let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
        let (rights, mut sent) = ([ControlMessage::ScmRights(&files)], 0);
        while sent < frame.len() {
            let rights = if sent == 0 && !files.is_empty() { &rights[..] } else { &[] };
            let (rest, flags) = ([IoSlice::new(&frame[sent..])], MsgFlags::MSG_NOSIGNAL);
            sent += restarting(|| sendmsg::<()>(self.0.as_raw_fd(), &rest, rights, flags, None))?;
        }
        Ok(())
    }

    /// The first byte of a message, and its descriptors.
    fn receive_first(&self) -> nix::Result<(Option<u8>, Vec<File>)> {
        let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; SCM_MAX_FD]));
        let (mut parts, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
        let received = recvmsg::<()>(self.0.as_raw_fd(), &mut parts, Some(&mut space), flags)?;
        let (count, mut files) = (received.bytes, Vec::new());
        for control in received.cmsgs()? {
            if let ControlMessageOwned::ScmRights(descriptors) = control {
                // SAFETY: the kernel has just made each for us.
                files.extend(descriptors.into_iter().map(|it| unsafe { File::from_raw_fd(it) }));
            }
        }
        Ok(((count == 1).then_some(byte[0]), files))
    }

    /// Receives one message. Nonsense is [`io::ErrorKind::InvalidData`].
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<File>)> {
        let (first, files) = restarting(|| self.receive_first())?;
        let mut length = [first.ok_or(io::ErrorKind::UnexpectedEof)?; 4];
        (&self.0).read_exact(&mut length[1..])?;
        let (length, mut text) = (u32::from_le_bytes(length), Vec::new());
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        if length as usize > MOST_BYTES {
            return Err(invalid(format!("a message of {length} bytes is too long")));
        }
        if (&self.0).take(length.into()).read_to_end(&mut text)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let message = serde_json::from_slice(&text);
        let column = |why: serde_json::Error| format!("no known message, at byte {}", why.column());
        Ok((message.map_err(|why| invalid(column(why)))?, files))
    }
}
