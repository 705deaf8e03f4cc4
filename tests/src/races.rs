//! A race detector for the device header, with vector clocks over what the CPU simulator reports.
//!
//! ThreadSanitizer does not model stand-alone fences, which are what the header orders with. This
//! does, along with release sequences and `__syncwarp`. The drive is `emu-gpu`, so its accesses to
//! rings, PRP lists and data are checked too. It tells a block's scope from the GPU's, and
//! `fences` checks the system's.

use std::{
    collections::HashMap,
    ops::Range,
    rc::Rc,
    sync::{Arc, mpsc},
    thread,
};

use nvm_gpu::internals::{
    cuda::{Device, DeviceInfo},
    queue::{Ordering, Path, QueueConfig},
};
use nvm_gpu_sim::{Simulator, simulator::Event, sys::*};

use crate::{
    rig,
    script::{Player, Scope, Stress},
};

/// The kernel has at most this many threads, and so have the controllers between them.
const THREADS: usize = 128;

/// For each thread, how many of its steps are known to have happened.
type Clock = [u32; 2 * THREADS];
const NOTHING: Clock = [0; 2 * THREADS];

fn join(into: &mut Clock, other: &Clock) {
    into.iter_mut().zip(other).for_each(|(own, other)| *own = (*own).max(*other));
}

/// A thread's fences at one scope.
#[derive(Clone)]
struct Fences {
    /// What the last one released.
    released: Option<Rc<Clock>>,
    /// What the next one will acquire.
    loaded: Clock,
}

/// Indices of what is kept for each scope. A fence or an acquire also works at the narrower one.
const BLOCK: usize = 0;
const GPU: usize = 1;

#[derive(Clone)]
struct Thread {
    now: Clock,
    fences: [Fences; 2],
}

impl Thread {
    const NEW: Self =
        Self { now: NOTHING, fences: [const { Fences { released: None, loaded: NOTHING } }; 2] };

    fn fence(&mut self, scope: usize) {
        for fences in &self.fences[..=scope] {
            join(&mut self.now, &fences.loaded);
        }
        let released = Rc::new(self.now);
        for fences in &mut self.fences[..=scope] {
            fences.released = Some(released.clone());
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Access {
    thread: usize,
    step: u32,
    kind: nvm_access,
}

impl Access {
    fn writes(&self) -> bool {
        matches!(self.kind, NVM_ACCESS_WRITE | NVM_ACCESS_STORE | NVM_ACCESS_UPDATE)
    }

    fn is_atomic(&self) -> bool {
        !matches!(self.kind, NVM_ACCESS_READ | NVM_ACCESS_WRITE)
    }
}

/// Four bytes of memory.
#[derive(Default)]
struct Word {
    /// Each thread's last access of each kind since the last plain write, which followed all before it.
    accesses: Vec<Access>,
    last_write: Option<Access>,
    /// Each thread's first read of that write.
    readers: Vec<Access>,
    /// What that write released at each scope.
    released: [Option<Rc<Clock>>; 2],
}

/// What a detector leaves out, to show that it would notice if the header did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Without {
    Nothing,
    Access(nvm_access),
    Meets,
}

struct Detector {
    without: Without,
    /// Of the last launch. The resident kernel's blocks are single warps.
    block_threads: usize,
    threads: Vec<Thread>,
    memory: HashMap<u64, Word>,
    accesses: u64,
    first_race: Option<String>,
}

impl Detector {
    fn restart(&mut self, block_threads: u32) {
        self.memory.clear();
        self.block_threads = block_threads as usize;
        self.threads = vec![Thread::NEW; 2 * THREADS];
    }

    /// The first thread of the block that has the thread `index`.
    fn block_of(&self, index: usize) -> usize {
        index - index % if index < THREADS { self.block_threads } else { 32 }
    }

    /// `threads` are those of the clock that the event's kernel has.
    fn see(&mut self, threads: &Range<usize>, event: Event) {
        let index = |thread: u32| {
            assert!((thread as usize) < threads.len());
            threads.start + thread as usize
        };
        match event {
            Event::Launch { block_threads } => self.restart(block_threads),
            Event::SyncWarp { .. } if self.without == Without::Meets => {}
            Event::SyncWarp { warp, lanes } => {
                let members = || {
                    (0..32)
                        .filter(|lane| lanes >> lane & 1 == 1)
                        .map(|lane| index(warp * 32 + lane))
                };
                let (mut now, mut loaded) = (NOTHING, [NOTHING; 2]);
                for member in members() {
                    join(&mut now, &self.threads[member].now);
                    for scope in [BLOCK, GPU] {
                        join(&mut loaded[scope], &self.threads[member].fences[scope].loaded);
                    }
                }
                for member in members() {
                    self.threads[member].now = now;
                    for scope in [BLOCK, GPU] {
                        self.threads[member].fences[scope].loaded = loaded[scope];
                    }
                }
            }
            Event::Access { thread, kind, address, bytes } => {
                let left_out = self.without == Without::Access(kind);
                match kind {
                    NVM_ACCESS_BLOCK_FENCE | NVM_ACCESS_FENCE | NVM_ACCESS_SYSTEM_FENCE
                        if left_out => {}
                    NVM_ACCESS_BLOCK_FENCE => self.threads[index(thread)].fence(BLOCK),
                    NVM_ACCESS_FENCE | NVM_ACCESS_SYSTEM_FENCE => {
                        self.threads[index(thread)].fence(GPU)
                    }
                    _ => {
                        let kind = if left_out { NVM_ACCESS_LOAD } else { kind };
                        for at in (address..address + u64::from(bytes)).step_by(4) {
                            self.access(index(thread), kind, at);
                        }
                    }
                }
            }
        }
    }

    fn access(&mut self, index: usize, kind: nvm_access, address: u64) {
        let writer = self.memory.get(&address).and_then(|word| word.last_write);
        let is_near = writer.is_some_and(|it| self.block_of(it.thread) == self.block_of(index));
        let (thread, word) = (&mut self.threads[index], self.memory.entry(address).or_default());
        thread.now[index] += 1;
        self.accesses += 1;
        let this = Access { thread: index, step: thread.now[index], kind };
        let unordered = |earlier: &Access| earlier.step > thread.now[earlier.thread];
        let races = |earlier: &&Access| {
            (this.writes() || earlier.writes())
                && !(this.is_atomic() && earlier.is_atomic())
                && unordered(earlier)
        };
        // Atomics never race. But two unordered stores may land either way round, as doorbell values
        // must not. A store that follows a read of the other is ordered after it.
        let overtaken = word.last_write.filter(|earlier| {
            kind == NVM_ACCESS_STORE && unordered(earlier) && word.readers.iter().all(unordered)
        });
        if let Some(earlier) = word.accesses.iter().find(races).or(overtaken.as_ref()) {
            self.first_race
                .get_or_insert_with(|| format!("at {address:#x}: {earlier:?}, then {this:?}"));
        }

        word.accesses.retain(|earlier| {
            kind != NVM_ACCESS_WRITE && (earlier.thread, earlier.kind) != (index, kind)
        });
        word.accesses.push(this);
        // What a block has released to itself reaches no other.
        for scope in if is_near { BLOCK..=GPU } else { GPU..=GPU } {
            let Some(released) = &word.released[scope] else { continue };
            match (kind, scope) {
                (NVM_ACCESS_ACQUIRE, _) | (NVM_ACCESS_BLOCK_ACQUIRE, BLOCK) => {
                    join(&mut thread.now, released)
                }
                (NVM_ACCESS_LOAD | NVM_ACCESS_UPDATE | NVM_ACCESS_BLOCK_ACQUIRE, _) => {
                    join(&mut thread.fences[scope].loaded, released)
                }
                _ => {}
            }
        }
        if !this.writes() {
            if word.readers.iter().all(|reader| reader.thread != index) {
                word.readers.push(this);
            }
            return;
        }
        for scope in [BLOCK, GPU] {
            let earlier = word.released[scope].take().filter(|_| is_near || scope == GPU);
            word.released[scope] = match (kind, earlier, &thread.fences[scope].released) {
                (NVM_ACCESS_WRITE, ..) => None,
                // An update carries on what the write before it released.
                (NVM_ACCESS_UPDATE, Some(mut earlier), own) => {
                    own.iter().for_each(|own| join(Rc::make_mut(&mut earlier), own));
                    Some(earlier)
                }
                (.., own) => own.clone(),
            };
        }
        word.last_write = Some(this);
        word.readers.clear();
    }
}

/// Runs `work` on a device that the detector watches, and returns the first race. Its drive has
/// `members` controllers.
pub fn watch(
    members: usize,
    without: Without,
    work: impl FnOnce(Arc<dyn Device>),
) -> Option<String> {
    watch_with(members, without, |_| {}, |_| Vec::new(), work)
}

/// The thread that stands for the CPU in `watch_beside_host`.
pub const HOST: u32 = THREADS as u32 - 1;

/// Does what `watch` does, with a `host` that tells what it has done before each event.
pub fn watch_beside_host(
    without: Without,
    host: impl FnMut(&Event) -> Vec<Event> + Send + 'static,
    work: impl FnOnce(Arc<dyn Device>),
) -> Option<String> {
    watch_with(1, without, |gpu| gpu.resident_threads = HOST / 32 * 32, host, work)
}

fn watch_with(
    members: usize,
    without: Without,
    change: fn(&mut DeviceInfo),
    mut host: impl FnMut(&Event) -> Vec<Event> + Send + 'static,
    work: impl FnOnce(Arc<dyn Device>),
) -> Option<String> {
    let (tell, events) = mpsc::sync_channel::<(Range<usize>, Vec<Event>)>(256);
    let detector = thread::spawn(move || {
        let (threads, memory) = Default::default();
        let mut detector =
            Detector { without, block_threads: 32, threads, memory, accesses: 0, first_race: None };
        for (threads, events) in events {
            for event in events {
                host(&event).into_iter().for_each(|earlier| detector.see(&threads, earlier));
                detector.see(&threads, event);
            }
        }
        assert!(detector.accesses > 50_000);
        detector.first_race
    });
    // Each controller runs on one CPU thread, by which it is told from the others.
    let (mut controllers, share) = (Vec::new(), THREADS / members);
    work(Simulator::observed(change, move |resident, events| {
        let (mut threads, own) = (0..THREADS, thread::current().id());
        if matches!(events, [Event::Launch { .. }]) {
            controllers.clear();
        } else if resident {
            if !controllers.contains(&own) {
                controllers.push(own);
            }
            let number = controllers.iter().position(|&other| other == own).unwrap();
            threads = THREADS + number * share..THREADS + (number + 1) * share;
        }
        tell.send((threads, events.to_vec())).unwrap()
    }));
    detector.join().unwrap()
}

/// Plays random scripts, and returns the first race.
fn first_race(
    scope: Scope,
    seed: u64,
    keys: &str,
    options: QueueConfig,
    without: Without,
) -> Option<String> {
    first_race_on(1, scope, seed, keys, options, without)
}

/// The same on a stripe of `members`, if they are several.
fn first_race_on(
    members: usize,
    scope: Scope,
    seed: u64,
    keys: &str,
    options: QueueConfig,
    without: Without,
) -> Option<String> {
    watch(members, without, |device| {
        let name = format!("emu-gpu:size=64M,mdts=16K,{keys}");
        let drive = match members {
            1 => rig::open_for(&device, &name),
            _ => rig::stripe_for(&device, &vec![name; members], 4096 << (2 * (seed / 4))),
        };
        let stress = Stress {
            seed,
            threads: 100,
            bursts: 2,
            longest_burst: 3,
            most_blocks: if seed.is_multiple_of(4) { 20 } else { 2 },
            in_step: seed.is_multiple_of(3),
            first_block: 0,
        };
        let mut model = rig::pattern_bytes(0, stress.bytes(&drive));
        stress.play(Player::new(&device, &drive, &options).at(scope), &mut model);
    })
}

fn options(path: Path, queues: u32, depth: u32) -> QueueConfig {
    let (path, queues, depth, timeout) = (Some(path), Some(queues), Some(depth), 10 * rig::TIMEOUT);
    QueueConfig { path, queues, depth, timeout, request_bytes: 16 << 10, ..QueueConfig::default() }
}

#[test]
fn neither_path_has_a_race() {
    let shapes =
        [("reorder=1", 1, 40), ("reorder=0", 1, 127), ("mqes=4", 2, 3), ("reorder=1", 2, 70)];
    for path in [Path::Direct, Path::Staged] {
        for (seed, (keys, queues, depth)) in (0..).zip(shapes) {
            let race = first_race(
                Scope::Device,
                seed,
                keys,
                options(path, queues, depth),
                Without::Nothing,
            );
            assert_eq!(race, None, "{path}, seed {seed}");
        }
    }
}

#[test]
fn the_ordering_read_has_no_race_with_lazy_data() {
    let options = QueueConfig { ordering: Some(Ordering::Read), ..options(Path::Direct, 2, 40) };
    assert_eq!(first_race(Scope::Device, 1, "lazy-data=1", options, Without::Nothing), None);
}

#[test]
fn a_stripe_has_no_race() {
    let ordered = QueueConfig { ordering: Some(Ordering::Read), ..options(Path::Direct, 1, 40) };
    let cases = [
        (3, 0, "reorder=1", options(Path::Staged, 1, 40)),
        (2, 4, "reorder=1", options(Path::Direct, 2, 7)),
        (2, 1, "lazy-data=1", ordered),
    ];
    for (members, seed, keys, options) in cases {
        assert_eq!(
            first_race_on(members, Scope::Device, seed, keys, options, Without::Nothing),
            None,
            "{seed}"
        );
    }
    let without = Without::Access(NVM_ACCESS_SYSTEM_FENCE);
    assert!(
        first_race_on(2, Scope::Device, 1, "reorder=1", options(Path::Staged, 1, 40), without)
            .is_some()
    );
}

#[test]
fn the_detector_notices_the_loss_of_each_kind_of_ordering() {
    let kinds = [NVM_ACCESS_FENCE, NVM_ACCESS_SYSTEM_FENCE, NVM_ACCESS_ACQUIRE];
    for without in kinds.map(Without::Access).into_iter().chain([Without::Meets]) {
        let race = first_race(Scope::Device, 1, "reorder=1", options(Path::Staged, 1, 40), without);
        assert!(race.is_some(), "{without:?}");
    }
}

/// With one queue, the blocks hand it on to each other.
#[test]
fn a_block_queue_has_no_race() {
    let ordered = QueueConfig { ordering: Some(Ordering::Read), ..options(Path::Direct, 2, 40) };
    let cases = [
        (1, 128, "reorder=1", options(Path::Direct, 1, 127)),
        (1, 64, "reorder=1", options(Path::Staged, 1, 40)),
        (1, 32, "mqes=4", options(Path::Direct, 2, 3)),
        (1, 64, "lazy-data=1", ordered),
        (3, 64, "reorder=1", options(Path::Staged, 1, 40)),
    ];
    for (seed, (members, threads, keys, options)) in (0..).zip(cases) {
        let race =
            first_race_on(members, Scope::Block(threads), seed, keys, options, Without::Nothing);
        assert_eq!(race, None, "seed {seed}");
    }
}

/// A GPU's fence is needed only where a queue changes hands, so its loss shows that scopes are told apart.
#[test]
fn the_detector_notices_the_loss_of_each_ordering_of_a_block_queue() {
    for kind in [NVM_ACCESS_BLOCK_FENCE, NVM_ACCESS_BLOCK_ACQUIRE, NVM_ACCESS_FENCE] {
        let options = options(Path::Staged, 1, 40);
        let race = first_race(Scope::Block(64), 1, "reorder=1", options, Without::Access(kind));
        assert!(race.is_some(), "{kind}");
    }
}
