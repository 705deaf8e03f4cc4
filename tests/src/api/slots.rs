//! Rows that are used in their slots: beside a plain model, under faults, and across streams and graphs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::FileExt,
    slice,
    sync::Arc,
    thread,
    time::Duration,
};

use fastrand::Rng;
use nvm_gpu::{
    Drive, OpenOptions, Result, Table, TableOptions,
    internals::cuda::{Device, DeviceMemory},
    raw::{Gpu, Indices, Output, Stream},
};
use nvm_gpu_sim::{Graph, Simulator, simulator::Replay};

use super::tables::Batch;
use crate::{
    interleavings::seeds,
    rig::{self, assert_fails},
};

on_simulator_and_gpu![
    a_stack_agrees_with_the_model_on_every_tier,
    a_large_table_has_its_rows_in_few_slots,
    a_failed_call_leaves_no_wrong_row,
    a_scan_with_prefetches_leaves_the_hot_rows,
    no_write_leaves_an_old_row,
    an_acquire_waits_for_the_work_on_the_last_one_s_stream,
];

/// The parts of each tensor of a stack's rows. None is aligned, and one needs several entries of a list.
const TENSORS: [&[u64]; 2] = [&[3, 1001], &[20_001]];
const FILE_BYTES: usize = 1 << 20;

/// A GPU, or else the host.
type Place<'a> = Option<&'a Arc<dyn Device>>;

/// Indices, and room for the numbers of their slots, in a device's memory.
struct Call {
    gpu: Gpu,
    ids: DeviceMemory,
    slots: DeviceMemory,
}

fn list(address: u64, count: u64) -> Indices {
    Indices { address, count, stride: 8, bytes: 8, signed: true, padding: Some(-7) }
}

impl Call {
    fn new(device: &Arc<dyn Device>, ids: &[i64]) -> Self {
        let [ids, slots] = [(); 2].map(|()| DeviceMemory::with(device, ids).unwrap());
        Self { gpu: Gpu::from_device(device.clone()), ids, slots }
    }

    fn list(&self) -> Indices {
        list(self.ids.address(), self.ids.length().0 / 8)
    }

    /// Without `check`, the test must wait for the call before it drops this.
    fn acquire(&self, table: &Table, stream: Stream, check: bool) -> Result<()> {
        let out = Output::device(self.gpu.clone(), stream, self.slots.address());
        // SAFETY: both are the device's memory, and outlive the call. Streams outlive the tests' tables.
        unsafe { table.acquire_raw(self.list(), out, check) }
    }

    fn slots(&self) -> Vec<u64> {
        self.slots.to_vec(0, self.list().count as usize).unwrap()
    }
}

fn acquire(place: Place, table: &Table, ids: &[i64]) -> Result<Vec<u64>> {
    let Some(device) = place else {
        let mut slots = vec![u64::MAX; ids.len()];
        let (ids, out) = (list(ids.as_ptr() as u64, ids.len() as u64), slots.as_mut_ptr() as u64);
        // SAFETY: these are the two slices.
        return unsafe { table.acquire_raw(ids, Output::host(out), true) }.map(|()| slots);
    };
    let call = Call::new(device, ids);
    call.acquire(table, Stream(0), true).map(|()| call.slots())
}

fn prefetch(place: Place, table: &Table, ids: &[i64]) {
    let (address, out) = match place {
        None => (ids.as_ptr() as u64, Output::host(0)),
        Some(device) => {
            let (gpu, ids) = (Gpu::from_device(device.clone()), DeviceMemory::with(device, ids));
            let ids = ids.unwrap();
            (ids.address(), Output::device(gpu, Stream(0), 0).owned_by(ids))
        }
    };
    // SAFETY: the host's call has ended when it returns, and a GPU's owns its indices.
    unsafe { table.prefetch_raw(list(address, ids.len() as u64), out) }.unwrap();
}

/// The tensors of one slot, one after another.
fn row_in(place: Place, table: &Table, slot: u64) -> Vec<u8> {
    let slots = table.slots_raw(place.map(|it| Gpu::from_device(it.clone())).as_ref()).unwrap();
    assert!(slot < slots.count());
    let mut row = Vec::new();
    for (start, length) in slots.addresses().into_iter().zip(slots.lengths()) {
        let mut tensor = vec![0; (length / slots.count()) as usize];
        let address = start + slot * tensor.len() as u64;
        // SAFETY: those bytes are in the slots' memory.
        unsafe {
            match place {
                Some(device) => device.download(address, &mut tensor).unwrap(),
                None => tensor = slice::from_raw_parts(address as *const u8, tensor.len()).into(),
            }
        }
        row.extend(tensor);
    }
    row
}

/// A table with a row for each block of the test pattern.
fn blocks(drive: &Drive, slots: u64) -> Table {
    let table = TableOptions::new(512).cache(slots * 512 * 9 / 8).open(drive).unwrap();
    assert_eq!(table.row_size(), 512);
    table
}

fn assert_has_blocks(place: Place, table: &Table, ids: &[i64], slots: &[u64]) {
    for (&id, &slot) in ids.iter().zip(slots) {
        assert!(row_in(place, table, slot) == rig::pattern_bytes(512 * id as u64, 512), "row {id}");
    }
}

/// How many of `ids` were hits. It checks their rows.
fn hits(place: Place, table: &Table, ids: &[i64]) -> u64 {
    let before = table.cache_counts().unwrap().hits;
    assert_has_blocks(place, table, ids, &acquire(place, table, ids).unwrap());
    table.cache_counts().unwrap().hits - before
}

/// What a cache must do, whatever its choice among slots with one score.
struct Model {
    rows: Vec<Option<i64>>,
    /// How often each row was wanted, with all counts halved at the end of each period.
    counts: BTreeMap<i64, u64>,
    period: u64,
    hits: u64,
    misses: u64,
    evictions: u64,
}

impl Model {
    fn new(slots: u64) -> Self {
        let (rows, counts) = (vec![None; slots as usize], BTreeMap::new());
        Self { rows, counts, period: 0, hits: 0, misses: 0, evictions: 0 }
    }

    fn follow(&mut self, ids: &[i64], slots: &[u64]) {
        while self.period < (self.hits + self.misses) / (128 * self.rows.len() as u64) {
            self.counts.values_mut().for_each(|count| *count /= 2);
            self.period += 1;
        }
        let given =
            BTreeSet::from_iter(ids.iter().copied().zip(slots.iter().map(|&it| it as usize)));
        let taken = BTreeSet::from_iter(given.iter().map(|&(_, slot)| slot));
        assert_eq!([given.len(), taken.len()], [BTreeSet::from_iter(ids).len(); 2]);
        let score = |row: Option<i64>| row.map_or(0, |row| (1 + self.counts[&row]).min(255));
        let spared = (0..self.rows.len()).filter(|slot| !taken.contains(slot));
        let lowest_spared = spared.map(|slot| score(self.rows[slot])).min().unwrap_or(u64::MAX);
        for &(id, slot) in &given {
            if self.rows.contains(&Some(id)) {
                assert_eq!(self.rows[slot], Some(id), "a cached row has moved");
                self.hits += 1;
            } else {
                assert!(score(self.rows[slot]) <= lowest_spared, "a hotter row was evicted");
                self.evictions += u64::from(self.rows[slot].is_some());
                self.misses += 1;
            }
        }
        for (id, slot) in given {
            self.rows[slot] = Some(id);
            *self.counts.entry(id).or_default() += 1;
        }
    }
}

/// Makes `calls` on a stack of 40 rows of the test pattern in `slots`.
fn compare_with_model(place: Place, drive: &Drive, slots: u64, calls: usize, seed: u64) {
    let (mut random, parts) = (Rng::with_seed(seed), TENSORS.concat());
    let (mut options, mut wanted) = (TableOptions::stack(&TENSORS), Vec::new());
    let file = rig::pattern_bytes(0, FILE_BYTES);
    for _ in 0..40 {
        let offsets = Vec::from_iter(parts.iter().map(|it| random.u64(..=FILE_BYTES as u64 - it)));
        let bytes = offsets.iter().zip(&parts).map(|(&at, &n)| &file[at as usize..][..n as usize]);
        wanted.push(Vec::from_iter(bytes).concat());
        options.stacked_row(&offsets);
    }
    let table = options.cache(slots * parts.iter().sum::<u64>()).open(drive).unwrap();
    table.warm(place.map(|it| Gpu::from_device(it.clone())).as_ref()).unwrap();
    let mut model = Model::new(slots);
    for _ in 0..calls {
        let skewed = |_| (40.0 * random.f64().powi(3)) as i64;
        let distinct = Vec::from_iter((0..slots.min(12)).map(skewed));
        // More than 64 indices take another first launch.
        let count = [1, 5, 30, 100][random.usize(..4)];
        let ids = Vec::from_iter((0..count).map(|_| distinct[random.usize(..distinct.len())]));
        let found = acquire(place, &table, &ids).unwrap();
        model.follow(&ids, &found);
        for (id, slot) in BTreeSet::from_iter(ids.into_iter().zip(found)) {
            assert!(row_in(place, &table, slot) == wanted[id as usize], "row {id}");
        }
    }
    let counts = table.cache_counts().unwrap();
    assert_eq!(
        (counts.hits, counts.misses, counts.evictions),
        (model.hits, model.misses, model.evictions)
    );
}

fn pattern_file() -> tempfile::TempPath {
    rig::closed_file_with(&rig::pattern_bytes(0, FILE_BYTES))
}

fn a_stack_agrees_with_the_model_on_every_tier(device: &Arc<dyn Device>) {
    let file = pattern_file();
    let pinned = OpenOptions::new().pin(1 << 30).open(&file);
    for drive in [Drive::open(&file), pinned, Drive::open("emu:size=1M")].map(Result::unwrap) {
        for (slots, calls) in [(1, 5), (6, 20), (40, 5)] {
            for place in [None, Some(device)] {
                compare_with_model(place, &drive, slots, calls, slots);
            }
        }
    }
    // Enough calls for the counts to be halved.
    for place in [None, Some(device)] {
        compare_with_model(place, &Drive::open(&file).unwrap(), 3, 300, 1);
    }
}

#[test]
fn interleavings_agree_with_the_model() {
    let file = pattern_file();
    for seed in seeds(6) {
        let device = Simulator::seeded(Replay::new(seed, |_| {}));
        let drive = OpenOptions::new().pin(1 << 30).open(&file).unwrap();
        compare_with_model(Some(&device), &drive, [2, 10, 40][seed as usize % 3], 12, seed);
    }
}

fn a_large_table_has_its_rows_in_few_slots(device: &Arc<dyn Device>) {
    let (drive, mut random) = (Drive::open("emu:size=1T").unwrap(), Rng::with_seed(1));
    for place in [None, Some(device)] {
        // More slots than a window has.
        let table = blocks(&drive, 5000);
        let mut draw = || Vec::from_iter((0..300).map(|_| random.i64(0..1 << 31)));
        let hot = draw();
        assert_eq!([(); 4].map(|()| hits(place, &table, &hot)), [0, 300, 300, 300]);
        for _ in 0..20 {
            acquire(place, &table, &draw()).unwrap();
        }
        assert!(table.cache_counts().unwrap().evictions > 0);
        assert_eq!((hits(place, &table, &draw()), hits(place, &table, &hot)), (0, 300));
    }
}

fn a_failed_call_leaves_no_wrong_row(device: &Arc<dyn Device>) {
    let drive = Drive::open("emu:size=1M,error-lba=9").unwrap();
    for place in [None, Some(device)] {
        let table = blocks(&drive, 8);
        let slots = table.slots_host().unwrap().count() as i64;
        let too_many = format!("{} distinct rows: the cache has {slots} slots", slots + 1);
        for (ids, words) in [
            (&[20, 9, 21][..], "read at block 9"),
            (&[20, 2048], "index 2048, at position 1, is out of range for 2048 rows"),
            (&[-1], "index -1"),
            (&Vec::from_iter(20..=20 + slots), &too_many),
        ] {
            for _ in 0..2 {
                assert_fails(acquire(place, &table, ids), words);
            }
            hits(place, &table, &Vec::from_iter(20..20 + slots));
        }
        assert_eq!(acquire(place, &table, &[-7, -7]).unwrap(), [0, 0], "that is the padding");
    }
    assert_fails(TableOptions::new(8).open(&drive).unwrap().slots_host(), "has no cache");
    let mut stack = TableOptions::stack(&[&[5000]]);
    stack.stacked_row(&[0]).cache(4096);
    assert_fails(stack.open(&drive), "a row takes 5000 bytes");
    let table = stack.cache(5000).open(&drive).unwrap();
    assert_fails(table.gather_host(&[0], &mut [0u8; 5000]), "acquire them");
    assert_fails(stack.stacked_row(&[1 << 20]).open(&drive), "past the end");
}

fn a_scan_with_prefetches_leaves_the_hot_rows(device: &Arc<dyn Device>) {
    let drive = Drive::open("emu:size=1M,latency=200us").unwrap();
    for place in [None, Some(device)] {
        let (table, hot) = (blocks(&drive, 32), Vec::from_iter(0..20));
        assert_eq!([(); 4].map(|()| hits(place, &table, &hot)), [0, 20, 20, 20]);
        let round = |number: i64| Vec::from_iter(100 + 4 * number..104 + 4 * number);
        for number in 0..20 {
            let slots = acquire(place, &table, &round(number)).unwrap();
            prefetch(place, &table, &round(number + 1));
            table.check().unwrap();
            assert_has_blocks(place, &table, &round(number), &slots);
        }
        assert_eq!(table.cache_counts().unwrap().misses, 20 + 4 * 21, "each row was read once");
        assert_eq!(hits(place, &table, &hot), 20);
        // A prefetch of more rows than there is room for is no error, and replaces none that is held.
        let slots = acquire(place, &table, &hot).unwrap();
        prefetch(place, &table, &Vec::from_iter(500..600));
        table.check().unwrap();
        assert_has_blocks(place, &table, &hot, &slots);
    }
}

fn no_write_leaves_an_old_row(device: &Arc<dyn Device>) {
    for place in [None, Some(device)] {
        let file = pattern_file();
        let drive = OpenOptions::new().write(true).open(&file).unwrap();
        let (table, batch) = (blocks(&drive, 8), Batch::new(device, &[3]));
        let row = || row_in(place, &table, acquire(place, &table, &[3]).unwrap()[0]);
        // Its gathers have a cache until the first acquire.
        batch.gather(&table, Stream(0), true).unwrap();
        assert_eq!([(); 2].map(|()| hits(place, &table, &[3])), [0, 1]);
        table.scatter_host(&[3], &[7u8; 512]).unwrap();
        assert_eq!(row(), [7; 512]);
        batch.scatter(&table, Stream(0), false).unwrap();
        assert_eq!(row(), rig::pattern_bytes(3 * 512, 512));
        table.check().unwrap();
        assert_eq!([(); 3].map(|()| hits(place, &table, &[3]))[2], 1);
        assert_fails(drive.resize(0), "slots");
        thread::sleep(Duration::from_millis(20));
        fs::File::options().write(true).open(&file).unwrap().write_all_at(&[1], 0).unwrap();
        assert_fails(acquire(place, &table, &[3]), "has changed since it was cached");
    }
}

fn an_acquire_waits_for_the_work_on_the_last_one_s_stream(device: &Arc<dyn Device>) {
    let [(first, _one), (second, _other)] = [(); 2].map(|()| device.lease_stream().unwrap());
    let table = blocks(&Drive::open("emu:size=1M").unwrap(), 8);
    let slow = TableOptions::new(512).open(&Drive::open("emu:latency=200ms").unwrap()).unwrap();
    let (calls, work) = ([[1], [2]].map(|it| Call::new(device, &it)), Batch::new(device, &[5]));
    calls[0].acquire(&table, first, true).unwrap();
    work.gather(&slow, first, false).unwrap();
    calls[1].acquire(&table, second, true).unwrap();
    assert_eq!(work.first_words(), [5 * 512 + 1]);
    slow.close().and(table.close()).unwrap();
}

#[test]
fn a_graph_acquires_layer_by_layer_beside_prefetches_and_after_failures() {
    let (device, file) = (Simulator::with_threads(2), pattern_file());
    for drive in [Drive::open(&file), Drive::open("emu:size=1M,latency=2ms")].map(Result::unwrap) {
        let (table, place) = (blocks(&drive, 16), Some(&device));
        let calls = [1, 6, 3].map(|count| Call::new(&device, &vec![0; count]));
        let capture = |stream| calls.iter().try_for_each(|it| it.acquire(&table, stream, false));
        let mut graph = Graph::capture(&*device, capture).unwrap();
        for step in 0..10 {
            let (first, last) = (if step == 4 { -1 } else { step }, [step, 50, 3 * step]);
            calls[0].ids.upload(0, &first).unwrap();
            calls[1].ids.upload(0, &[1i64, 2, 3, 4, 5, 6].map(|it| 100 * it + step)).unwrap();
            calls[2].ids.upload(0, &last).unwrap();
            prefetch(place, &table, &[1000 + step, 50]);
            graph.start().unwrap();
            match first {
                -1 => assert_fails(table.check(), "index -1"),
                _ => table.check().unwrap(),
            }
            assert_has_blocks(place, &table, &last, &calls[2].slots());
        }
    }
}
