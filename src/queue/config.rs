//! What a caller may choose about GPU queues.

use std::{fmt, time::Duration};

/// How data gets into GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// The drive writes data and completions into GPU memory.
    Direct,
    /// The drive writes a bounce pool in pinned host memory, and GPU threads copy onward.
    Staged,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "direct",
            Self::Staged => "staged",
        })
    }
}

/// Whose memory something is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The GPU's.
    Gpu,
    /// The host's, pinned.
    Host,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "gpu",
            Self::Host => "host",
        })
    }
}

/// How the direct path knows that data has landed when its completion has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ordering {
    /// The GPU orders peer writes.
    Native,
    /// A further read, shared among threads, pushes them through.
    Read,
}

impl fmt::Display for Ordering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Read => "read",
        })
    }
}

/// What is `None` is chosen to suit the drive and the GPU. What is set is never silently changed,
/// but for `depth`, which the memory may cap.
#[derive(Clone, Debug)]
pub struct QueueConfig {
    /// The path.
    pub path: Option<Path>,
    /// Where the direct path keeps submission queues. The topology sets the default.
    pub sq: Option<Placement>,
    /// How the direct path orders data.
    pub ordering: Option<Ordering>,
    /// The number of queue pairs.
    pub queues: Option<u32>,
    /// Whether to leave half of a drive's free queue pairs to others, unless `queues` is set.
    pub leave_room: bool,
    /// Whether kernels may call `nvm::pread`, whose slots take GPU memory.
    pub has_pread: bool,
    /// Commands in flight on each.
    pub depth: Option<u32>,
    /// The most commands in flight on each member, over all of these queues. A PCIe drive has a
    /// limit by default, unless `queues` or `depth` is set.
    pub in_flight: Option<u32>,
    /// How many threads will submit. With the next two, it sizes what was left open.
    pub threads: u64,
    /// How many requests each will have in flight.
    pub requests_per_thread: u64,
    /// The size of a usual request. Larger ones work, and may be split.
    pub request_bytes: u64,
    /// How long a command may take.
    pub timeout: Duration,
    /// Whether to poison bounce space before each read, so that stale data cannot pass a check.
    pub poison: bool,
    /// Whether a route is refused if the data of its first read is not there. Without that, the
    /// caller must check data itself.
    pub checks_first_read: bool,
    /// Whether a CPU thread must relay the doorbells, even if the GPU could ring them.
    pub relay: bool,
}

impl QueueConfig {
    /// Whether it asks for something that exists on the direct path alone.
    pub(super) fn implies_direct(&self) -> bool {
        self.sq == Some(Placement::Gpu) || self.ordering == Some(Ordering::Read)
    }

    /// The path that it asks for, by name or in that way.
    pub(super) fn named_path(&self) -> Option<Path> {
        self.path.or(self.implies_direct().then_some(Path::Direct))
    }
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            path: None,
            sq: None,
            ordering: None,
            queues: None,
            leave_room: false,
            has_pread: false,
            depth: None,
            in_flight: None,
            threads: 16384,
            requests_per_thread: 1,
            request_bytes: 4096,
            timeout: Duration::from_secs(10),
            poison: false,
            checks_first_read: true,
            relay: false,
        }
    }
}
