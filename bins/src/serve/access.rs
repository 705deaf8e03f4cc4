//! Who may use a server.

use std::os::{fd::AsRawFd, unix::net::UnixStream};

use nix::{
    libc,
    sys::socket::{UnixCredentials, getsockopt, sockopt},
    unistd::{Gid, Group, geteuid},
};
use nvm_gpu::{Error, Result, error};

/// Root, the server's own user, and the members of a group.
#[derive(Clone, Copy)]
pub struct Access {
    pub group: Option<Gid>,
}

/// The supplementary groups that the peer had when it connected.
fn peer_groups(stream: &UnixStream) -> Vec<libc::gid_t> {
    const NGROUPS_MAX: usize = 65536;
    let mut groups = vec![0; NGROUPS_MAX];
    let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
    let (socket, list) = (stream.as_raw_fd(), groups.as_mut_ptr().cast());
    // SAFETY: the call writes at most `bytes` to the list, and then their number.
    let result = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, list, &mut bytes)
    };
    groups.truncate(if result == 0 { bytes as usize / size_of::<libc::gid_t>() } else { 0 });
    groups
}

impl Access {
    /// `group` is a name or a number.
    pub fn new(group: Option<&str>) -> Result<Self> {
        let find = |name: &str| {
            let named = Group::from_name(name).ok().flatten().map(|group| group.gid);
            let found = named.or(name.parse().ok().map(Gid::from_raw));
            found.ok_or_else(|| error!(Invalid, "there is no group {name}"))
        };
        Ok(Self { group: group.map(find).transpose()? })
    }

    /// The peer's credentials, if it is allowed. This holds whatever the socket's mode has become.
    pub fn admit(&self, stream: &UnixStream) -> Result<UnixCredentials> {
        let peer = getsockopt(stream, sockopt::PeerCredentials)
            .map_err(|cause| Error::os("the server cannot tell who connected", cause))?;
        let is_member = |group: Gid| {
            peer.gid() == group.as_raw() || peer_groups(stream).contains(&group.as_raw())
        };
        if [0, geteuid().as_raw()].contains(&peer.uid()) || self.group.is_some_and(is_member) {
            return Ok(peer);
        }
        Err(error!(Os, "its server does not admit user {}", peer.uid())
            .with_help("run as root, or as a member of the group in `nvm-ctl serve --group`"))
    }
}
