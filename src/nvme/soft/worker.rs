//! One worker: it fetches commands from its queues, has the store run them, and posts the results.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    BusMap, Condition, Faults, Shape, Timing,
    faults::Fault,
    ring::{BadDoorbell, Rings},
    store::{Operation, Session},
    walk,
};
use crate::{
    file::{Action, Disk, Segment, Tag},
    nvme::spec::{Command, Completion, Status, io},
};

/// Commands taken from one queue before the next has its turn.
const BATCH: usize = 32;
/// Completions are posted together, but wait for no more than this much copying.
const BYTES_BETWEEN_POSTS: u64 = 128 << 10;
/// The prefetch distance, in commands.
const PREFETCH_DISTANCE: usize = 3;
/// No driver uses this CID.
const STRAY_CID: u16 = 0xffff;

/// Read data that `lazy-data` is holding back.
struct Withheld {
    data: Vec<u8>,
    segments: Vec<Segment>,
    _map: Arc<BusMap>,
}

/// What all workers of a controller share.
pub struct Shared {
    pub shape: Shape,
    timing: Timing,
    faults: Faults,
    fetched: AtomicU64,
    next_slot: AtomicU64,
    fatal: AtomicBool,
    gone: AtomicBool,
    withheld: Mutex<Vec<Withheld>>,
}

impl Shared {
    pub fn new(shape: Shape, timing: Timing, faults: Faults) -> Self {
        let (fetched, next_slot, fatal, gone, withheld) = Default::default();
        Self { shape, timing, faults, fetched, next_slot, fatal, gone, withheld }
    }

    pub fn condition(&self) -> Condition {
        match (self.gone.load(Relaxed), self.fatal.load(Relaxed)) {
            (true, _) => Condition::Gone,
            (false, true) => Condition::Fatal,
            (false, false) => Condition::Working,
        }
    }

    pub fn reset(&self) {
        self.fatal.store(false, Relaxed);
        self.next_slot.store(0, Relaxed);
        self.withheld.lock().clear();
    }

    /// The lock is held throughout, so that no other fetch overtakes data that is still landing.
    fn land_withheld(&self) {
        for withheld in self.withheld.lock().drain(..) {
            // SAFETY: it holds the map that its segments came from.
            unsafe { walk::scatter(&withheld.data, &withheld.segments) };
        }
    }

    fn check(&self, command: &Command) -> Result<Action, Status> {
        let action = match command.opcode {
            io::FLUSH => Action::Flush,
            io::READ => Action::Read,
            io::WRITE => Action::Write { durable: command.cdw12 & io::FORCE_UNIT_ACCESS != 0 },
            _ => return Err(Status::INVALID_OPCODE),
        };
        let shape = &self.shape;
        let blocks = u64::from(command.blocks());
        if command.flags != 0 {
            Err(Status::INVALID_FIELD)
        } else if command.nsid != 1 {
            Err(Status::INVALID_NAMESPACE)
        } else if action == Action::Flush {
            Ok(action)
        } else if shape.max_transfer.is_some_and(|most| blocks << shape.block_shift > most) {
            Err(Status::INVALID_FIELD)
        } else if command.lba().checked_add(blocks).is_none_or(|end| end > shape.blocks) {
            Err(Status::OUT_OF_RANGE)
        } else if action != Action::Read && !shape.writable {
            Err(Status::WRITE_PROTECTED)
        } else if covers(command, self.faults.error_block) {
            Err(if action == Action::Read { Status::READ_ERROR } else { Status::WRITE_FAULT })
        } else {
            Ok(action)
        }
    }
}

fn covers(command: &Command, block: Option<u64>) -> bool {
    block.is_some_and(|block| block.wrapping_sub(command.lba()) < command.blocks().into())
}

struct Queue {
    rings: Rings,
    unposted: VecDeque<Completion>,
    /// One bit for each CID that is outstanding.
    cids: Box<[u64; 1024]>,
    /// Operations that the store has yet to finish.
    in_store: usize,
    /// It has been deleted, and stays only until `in_store` is zero.
    closing: bool,
}

impl Queue {
    /// Returns whether the CID was free.
    fn claim(&mut self, cid: u16) -> bool {
        let (word, bit) = (&mut self.cids[usize::from(cid / 64)], 1 << (cid % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    fn complete(&mut self, cid: u16, status: Status) {
        self.unposted.push_back(Completion { result: 0, cid, status });
    }

    fn post(&mut self) -> Result<(), BadDoorbell> {
        while let Some(&completion) = self.unposted.front() {
            if self.closing || !self.rings.post(completion)? {
                break;
            }
            self.cids[usize::from(completion.cid / 64)] &= !(1 << (completion.cid % 64));
            self.unposted.pop_front();
        }
        Ok(())
    }
}

/// The state of one worker. Times are nanoseconds on a clock that its caller keeps.
pub struct Worker {
    shared: Arc<Shared>,
    session: Box<dyn Session>,
    pub map: Arc<BusMap>,
    queues: Vec<Queue>,
    /// Commands that are not yet due, by time and then by arrival.
    delayed: BTreeMap<(u64, u64), (u16, Command, Fault)>,
    arrivals: u64,
    random: fastrand::Rng,
    /// Whether commands can skip the timing model and the fault injection.
    plain: bool,
    segments: Vec<Segment>,
    finished: Vec<(Tag, Status)>,
}

impl Worker {
    pub fn new(shared: Arc<Shared>, session: Box<dyn Session>, number: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(shared.timing.seed.wrapping_add(number)),
            plain: shared.timing.is_immediate() && !shared.faults.any(),
            shared,
            session,
            map: Arc::default(),
            queues: Vec::new(),
            delayed: BTreeMap::new(),
            arrivals: 0,
            segments: Vec::new(),
            finished: Vec::new(),
        }
    }

    pub fn attach(&mut self, rings: Rings) {
        let (unposted, cids) = (VecDeque::new(), Box::new([0; 1024]));
        self.queues.push(Queue { rings, unposted, cids, in_store: 0, closing: false });
    }

    /// Stops serving a queue. Returns whether the store is done with it; if not, ask again.
    pub fn detach(&mut self, id: u16) -> bool {
        self.delayed.retain(|_, (queue, ..)| *queue != id);
        let Some(index) = self.index_of(id) else { return true };
        self.queues[index].closing = true;
        let done = self.queues[index].in_store == 0;
        if done {
            self.queues.remove(index);
        }
        done
    }

    /// Whether every command that it has fetched has been completed.
    pub fn is_idle(&self) -> bool {
        let is_done = |queue: &Queue| queue.in_store == 0 && queue.unposted.is_empty();
        self.delayed.is_empty() && self.queues.iter().all(is_done)
    }

    /// When the next delayed command is due.
    pub fn next_due(&self) -> Option<u64> {
        self.delayed.first_key_value().map(|((due, _), _)| *due)
    }

    /// What its last poll saw of a disk.
    pub fn disk(&self) -> Disk {
        self.session.disk()
    }

    /// Does what can be done now. Returns whether there was anything.
    pub fn poll(&mut self, clock: &dyn Fn() -> u64) -> bool {
        self.try_poll(clock).unwrap_or_else(|BadDoorbell| {
            self.shared.fatal.store(true, Relaxed);
            false
        })
    }

    fn index_of(&self, id: u16) -> Option<usize> {
        self.queues.iter().position(|queue| queue.rings.id() == id)
    }

    fn try_poll(&mut self, clock: &dyn Fn() -> u64) -> Result<bool, BadDoorbell> {
        let mut busy = false;
        for index in 0..self.queues.len() {
            if self.shared.condition() == Condition::Working {
                busy |= self.serve(index, clock)?;
            }
        }
        // Even a failed controller collects, since a reset waits for the store.
        self.session.collect(&mut self.finished);
        busy |= !self.finished.is_empty();
        while let Some((tag, status)) = self.finished.pop() {
            let index = self.index_of(tag.queue).expect("a queue outlives its operations");
            self.queues[index].in_store -= 1;
            self.queues[index].complete(tag.cid, status);
        }
        if self.shared.condition() != Condition::Working {
            return Ok(false);
        }
        let now = if self.delayed.is_empty() { 0 } else { clock() };
        while let Some(first) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let (queue, command, fault) = first.remove();
            let index = self.index_of(queue).expect("detaching drops delayed commands");
            self.execute(index, &command, fault);
            busy = true;
        }
        self.queues.iter_mut().try_for_each(Queue::post)?;
        Ok(busy)
    }

    fn serve(&mut self, index: usize, clock: &dyn Fn() -> u64) -> Result<bool, BadDoorbell> {
        let queue = &mut self.queues[index];
        if queue.closing || !queue.unposted.is_empty() {
            return Ok(false);
        }
        let count = BATCH.min(queue.rings.waiting()? as usize);
        if count == 0 {
            return Ok(false);
        }
        let mut batch = [Command::default(); BATCH];
        let batch = &mut batch[..count];
        batch.fill_with(|| queue.rings.fetch());
        if self.shared.faults.lazy_data {
            self.shared.land_withheld();
        }
        let shift = self.shared.shape.block_shift;
        let mut unposted_bytes = 0;
        batch.iter().take(PREFETCH_DISTANCE).for_each(|first| self.prefetch(first));
        for (position, command) in batch.iter().enumerate() {
            batch.get(position + PREFETCH_DISTANCE).inspect(|later| self.prefetch(later));
            if !self.queues[index].claim(command.cid) {
                self.queues[index].complete(command.cid, Status::ID_CONFLICT);
            } else if self.plain {
                self.execute(index, command, Fault::None);
            } else {
                self.schedule(index, command, clock());
            }
            unposted_bytes += u64::from(command.blocks()) << shift;
            if unposted_bytes >= BYTES_BETWEEN_POSTS || position + 1 == count {
                self.queues[index].post()?;
                unposted_bytes = 0;
            }
        }
        Ok(true)
    }

    fn prefetch(&self, command: &Command) {
        let shift = self.shared.shape.block_shift;
        self.session.prefetch(command.lba() << shift, u64::from(command.blocks()) << shift);
    }

    fn schedule(&mut self, index: usize, command: &Command, now: u64) {
        let shared = &*self.shared;
        let fault = shared.faults.at(shared.fetched.fetch_add(1, Relaxed) + 1);
        let mut due = shared.timing.due(now, &shared.next_slot, &mut self.random);
        match fault {
            Fault::Drop => return,
            Fault::Fatal => return shared.fatal.store(true, Relaxed),
            Fault::Vanish => return shared.gone.store(true, Relaxed),
            Fault::Late => due += shared.faults.lateness.as_nanos() as u64,
            Fault::None | Fault::Stray | Fault::Lose => {}
        }
        self.arrivals += 1;
        self.delayed.insert((due, self.arrivals), (self.queues[index].rings.id(), *command, fault));
    }

    fn execute(&mut self, index: usize, command: &Command, fault: Fault) {
        let cid = if fault == Fault::Stray { STRAY_CID } else { command.cid };
        let tag = Tag { queue: self.queues[index].rings.id(), cid };
        match self.start(tag, command, fault).unwrap_or_else(Some) {
            Some(status) => self.queues[index].complete(cid, status),
            None => self.queues[index].in_store += 1,
        }
    }

    fn start(
        &mut self,
        tag: Tag,
        command: &Command,
        fault: Fault,
    ) -> Result<Option<Status>, Status> {
        let action = self.shared.check(command)?;
        let (shift, faults) = (self.shared.shape.block_shift, &self.shared.faults);
        let (mut offset, mut length) = (0, 0);
        self.segments.clear();
        if action != Action::Flush {
            (offset, length) = (command.lba() << shift, u64::from(command.blocks()) << shift);
            walk::walk(&self.map, command.prps, length, &mut self.segments)?;
        }
        if fault == Fault::Lose {
            return Ok(Some(Status::SUCCESS));
        }
        let (segments, map) = (&self.segments[..], &self.map);
        let operation = Operation { tag, action, offset, length, segments, owner: map };
        let to_peer = || map.resolve(command.prps.first, 1).is_some_and(|(window, _)| window.peer);
        let (corrupt, lazy) =
            (covers(command, faults.corrupt_block), faults.lazy_data && to_peer());
        if action != Action::Read || !(corrupt || lazy) {
            return Ok(self.session.start(&operation));
        }

        // Only `emu` has faults, and its store finishes at once, so `data` lives long enough.
        let mut data = vec![0; length as usize];
        let whole = [Segment { start: data.as_mut_ptr(), length: data.len() }];
        let status = self.session.start(&Operation { segments: &whole, ..operation });
        assert!(status.is_some(), "faults need a store in memory");
        if let Some(block) = faults.corrupt_block.filter(|_| corrupt) {
            data[((block - command.lba()) << shift) as usize + 100] ^= 0x10;
        }
        if lazy {
            let withheld = Withheld { data, segments: segments.to_vec(), _map: map.clone() };
            self.shared.withheld.lock().push(withheld);
        } else {
            // SAFETY: the segments come from `map`, which we hold.
            unsafe { walk::scatter(&data, segments) };
        }
        Ok(status)
    }
}
