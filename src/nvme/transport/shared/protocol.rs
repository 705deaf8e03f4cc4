//! What a client and its server say to each other. Each request gets one reply, and the server never
//! speaks first.

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, nvme::spec::Status};

/// It changes when a message changes its meaning. `Hello` and `Failure` never do.
pub const VERSION: u32 = 1;
/// The most bytes in a message.
pub const MOST_BYTES: usize = 8 << 20;
/// The most ranges in a lease, which then fits a message.
pub const MOST_RANGES: usize = 1 << 17;

/// A set of queue pairs is named by its first id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Request {
    /// It comes first.
    Hello { version: u32 },
    /// Asks who holds what.
    Status,
    /// Becomes a user of the drive. The welcome carries the board and, for PCIe, a lent file.
    Attach,
    /// Reserves `count` consecutive ids.
    Reserve { count: u32 },
    /// Creates a set anew, on the bus addresses of each pair's SQ and CQ.
    Create { set: u16, sq_entries: u32, cq_entries: u32, rings: Vec<(u64, u64)> },
    /// Has the server delete a set before Linux changes any of these ranges of LBAs.
    Lease { set: u16, ranges: Vec<(u64, u64)> },
    /// Ends a set's DMA, and keeps its ids.
    Delete { set: u16 },
    /// Ends a set's DMA, and gives its ids back.
    Release { set: u16 },
    /// Runs an admin command, given as its 16 dwords.
    Admin { command: [u32; 16] },
    /// For `emu`: puts the memfd that comes with this on the bus.
    Map,
    /// For `emu`: takes it off.
    Unmap { address: u64 },
    /// For `emu`: reads a register.
    Read { offset: u64 },
    /// For `emu`: rings a doorbell.
    Ring { offset: u64, value: u32 },
}

/// The reply to a request that has succeeded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Answer {
    /// There is nothing to say.
    Done,
    /// A set's first id, a bus address, or a register's value.
    Number(u64),
    /// To `Admin`: dword 0, and the status field.
    Completed { result: u32, status: u16 },
    /// To `Attach`.
    Welcome(Welcome),
    /// To `Status`.
    Status(ServerStatus),
}

/// What a client may do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// What the server calls the drive.
    pub drive: String,
    /// The most queue pairs that the client may hold.
    pub share: u16,
    /// With one, the client must not write.
    pub export: Option<Export>,
}

/// A namespace that Linux has as a block device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Export {
    /// Its name in `/dev`.
    pub disk: String,
    /// The namespace's id.
    pub namespace: u32,
}

/// Who holds what. The keys are an interface of `nvm-ctl list`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "docs/sharing.md has them")]
pub struct ServerStatus {
    pub drive: String,
    pub pid: u32,
    pub queue_pairs: u16,
    pub share: u16,
    pub resets: u64,
    pub export: Option<Export>,
    pub clients: Vec<ClientStatus>,
}

/// What one client holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "docs/sharing.md has them")]
pub struct ClientStatus {
    pub pid: u32,
    pub uid: u32,
    pub queue_pairs: u32,
    pub leases: u32,
}

/// An error on its way to the client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    kind: String,
    status: Option<u16>,
    message: String,
    help: Option<String>,
}

/// What every request gets.
pub type Reply = Result<Answer, Failure>;

/// The kinds that keep their name. Any other is the controller's.
const KINDS: [ErrorKind; 6] = [
    ErrorKind::Usage,
    ErrorKind::Invalid,
    ErrorKind::Unsupported,
    ErrorKind::OutOfMemory,
    ErrorKind::Os,
    ErrorKind::Timeout,
];

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            kind: format!("{:?}", error.kind()),
            status: error.nvme_status(),
            message: error.message().into(),
            help: error.help().map(Into::into),
        }
    }
}

impl Failure {
    /// The error as the client reports it.
    pub fn into_error(self) -> Error {
        let Self { kind, status, message, help } = self;
        let named = KINDS.into_iter().find(|known| format!("{known:?}") == kind);
        let command = status.map(|status| ErrorKind::Command(Status::from_field(status)));
        let error = Error::new(command.or(named).unwrap_or(ErrorKind::Controller), message);
        help.into_iter().fold(error, Error::with_help)
    }
}
