//! The requests of Linux's block layer, as commands on a queue pair of the server's own.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Result, error,
    internals::{
        dma::HostMemory,
        driver::{CommandData, Namespace, QueuePair},
        spec::{Command, FLUSH_TIMEOUTS, Status, io},
    },
};
use zerocopy::IntoBytes;

use super::SharedDrive;
use crate::stderr;

const DEPTH: u32 = 64;
const LARGEST_TRANSFER: u64 = 256 << 10;
/// Linux's own for NVMe.
const TIMEOUT: Duration = Duration::from_secs(30);
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);
/// A request fails once it has been through this many resets.
const MOST_RESETS: u32 = 3;
/// A command that the drive has failed is repeated this often, as Linux's driver does.
const MOST_RETRIES: u32 = 5;
/// Dataset Management's attribute, in CDW11.
const DEALLOCATE: u32 = 4;

/// What Linux asks for. The ranges are of LBAs.
#[derive(Clone, Debug)]
pub enum Operation {
    Read(Range<u64>),
    /// With whether it must reach stable storage before it completes (FUA).
    Write(Range<u64>, bool),
    Discard(Range<u64>),
    Flush,
}

/// What a request has been through.
#[derive(Clone, Copy, Default)]
struct Setbacks {
    resets: u32,
    retries: u32,
}

struct InFlight {
    command: Command,
    deadline: Instant,
    setbacks: Setbacks,
}

/// A request is named by its tag, which is its CID too.
pub struct BlockIo {
    /// It is dropped first, which ends the DMA to `buffers`.
    pair: QueuePair,
    buffers: Vec<CommandData>,
    in_flight: Vec<Option<InFlight>>,
    /// Requests that have failed with no completion.
    failed: Vec<u16>,
    next_check: Instant,
    ends_leases: bool,
    pub namespace: Namespace,
    drive: Arc<SharedDrive>,
}

/// Only a build for tests can be told not to, so that the test of leases can be seen to fail.
fn ends_leases() -> bool {
    #[cfg(feature = "test-switches")]
    if std::env::var_os("NVM_TEST_NO_LEASES").is_some_and(|value| value == "1") {
        return false;
    }
    true
}

impl BlockIo {
    pub fn new(drive: &Arc<SharedDrive>, namespace: u32) -> Result<Self> {
        let namespace = Namespace::open(&drive.controller, namespace, true)?;
        let pair = QueuePair::new(&namespace, None, DEPTH, 0, |_| Ok(None))?;
        let bytes = namespace.max_transfer().min(LARGEST_TRANSFER);
        let buffers = (0..pair.depth()).map(|_| CommandData::new(&drive.controller, bytes));
        Ok(Self {
            buffers: buffers.collect::<Result<_>>()?,
            in_flight: (0..pair.depth()).map(|_| None).collect(),
            failed: Vec::new(),
            next_check: Instant::now(),
            ends_leases: ends_leases(),
            drive: drive.clone(),
            pair,
            namespace,
        })
    }

    /// Tags are below this.
    pub fn depth(&self) -> u16 {
        self.buffers.len() as u16
    }

    /// The most bytes in a read or a write.
    pub fn max_transfer(&self) -> u64 {
        self.namespace.max_transfer().min(LARGEST_TRANSFER)
    }

    /// Where a request's data is.
    pub fn buffer(&self, tag: u16) -> &HostMemory {
        &self.buffers[usize::from(tag)].dma.memory
    }

    pub fn is_idle(&self) -> bool {
        self.failed.is_empty() && self.in_flight.iter().all(Option::is_none)
    }

    /// Starts a request under a tag that is free. Its range must be within the limits.
    pub fn start(&mut self, tag: u16, operation: &Operation) {
        let (data, nsid) = (&self.buffers[usize::from(tag)], self.namespace.id());
        let transfer = |opcode, blocks: &Range<u64>| {
            let bytes = (blocks.end - blocks.start) << self.namespace.block_shift();
            assert!(bytes <= self.max_transfer(), "Linux keeps to the limits that it was given");
            let count = (blocks.end - blocks.start) as u32;
            Command::transfer(opcode, nsid, blocks.start, count, data.prps_of(bytes))
        };
        let command = match operation {
            Operation::Read(blocks) => transfer(io::READ, blocks),
            Operation::Write(blocks, is_forced) => {
                let write = transfer(io::WRITE, blocks);
                Command {
                    cdw12: write.cdw12 | (u32::from(*is_forced) * io::FORCE_UNIT_ACCESS),
                    ..write
                }
            }
            Operation::Discard(blocks) => {
                let range = [(blocks.end - blocks.start) << 32, blocks.start];
                self.buffer(tag).write(0, range.as_bytes());
                let (opcode, prps) =
                    (io::DATASET_MANAGEMENT, data.prps_of(size_of_val(&range) as u64));
                Command { opcode, nsid, prps, cdw11: DEALLOCATE, ..Command::default() }
            }
            Operation::Flush => Command::flush(nsid),
        };
        if let Operation::Write(blocks, _) | Operation::Discard(blocks) = operation
            && self.ends_leases
        {
            self.drive.end_leases(blocks);
        }
        if !self.pair.is_live() {
            self.recover();
        }
        self.push(Command { cid: tag, ..command }, Setbacks::default());
    }

    fn push(&mut self, command: Command, setbacks: Setbacks) {
        if setbacks.resets > MOST_RESETS || !self.pair.is_live() {
            return self.failed.push(command.cid);
        }
        let timeouts = if command.opcode == io::FLUSH { FLUSH_TIMEOUTS } else { 1 };
        let deadline = Instant::now() + TIMEOUT * timeouts;
        self.in_flight[usize::from(command.cid)] = Some(InFlight { command, deadline, setbacks });
        // SAFETY: its CID was free, and it names only that CID's buffer, which outlives the queue.
        unsafe { self.pair.push(command) };
    }

    /// After a reset: makes the queue again, and repeats what was in flight. Each is safe to repeat.
    fn recover(&mut self) {
        let created = self.drive.with_accounts(|_| self.pair.ensure_created());
        created.unwrap_or_else(|error| stderr::say(format_args!("error: {error}")));
        let lost: Vec<_> = self.in_flight.iter_mut().filter_map(Option::take).collect();
        for InFlight { command, setbacks, .. } in lost {
            self.push(command, Setbacks { resets: setbacks.resets + 1, ..setbacks });
        }
    }

    fn check_health(&self) -> Result<()> {
        let now = Instant::now();
        if self.in_flight.iter().flatten().any(|request| request.deadline < now) {
            return Err(error!(Timeout, "a command has not completed in time"));
        }
        self.drive.controller.check_health()
    }

    /// Has the drive go on, and returns a request that has ended, with whether it succeeded.
    pub fn poll(&mut self) -> Option<(u16, bool)> {
        if let Some(tag) = self.failed.pop() {
            return Some((tag, false));
        }
        let rung = self.pair.ring();
        if let Some(completion) = self.pair.pop()
            && let Some(request) = self.in_flight.get_mut(usize::from(completion.cid))
            && let Some(InFlight { command, setbacks, .. }) = request.take()
        {
            let has_succeeded = completion.status == Status::SUCCESS;
            if has_succeeded || completion.status.do_not_retry() || setbacks.retries == MOST_RETRIES
            {
                return Some((completion.cid, has_succeeded));
            }
            self.push(command, Setbacks { retries: setbacks.retries + 1, ..setbacks });
        }
        if Instant::now() >= self.next_check && !self.is_idle() {
            self.next_check = Instant::now() + HEALTH_INTERVAL;
            if let Err(error) = rung.and_then(|()| self.check_health()) {
                stderr::say(format_args!(
                    "resetting {}: {}",
                    self.namespace.name(),
                    error.message()
                ));
                self.pair.abandon();
            }
            if !self.pair.is_live() {
                self.recover();
            }
        }
        None
    }
}
