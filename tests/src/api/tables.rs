//! Tables, through the calls that the C and Python interfaces make.

use std::{
    fs::{self, File},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Drive, ErrorKind, OpenOptions, Path, Result, Table, TableOptions,
    internals::{
        cuda::{Device, DeviceMemory},
        file::Change,
    },
    raw::{Gpu, Indices, Input, Output, Stream},
};

use crate::rig::{self, assert_fails};

on_simulator_and_gpu![
    rows_arrive_with_and_without_a_cache,
    an_unchecked_failure_stays_with_its_table,
    a_gather_does_not_wait_for_one_on_another_stream,
    an_interrupt_ends_a_wait_for_a_lost_command,
];

/// A table with a row for each block. A row's first word is its offset, plus one.
pub fn blocks_of(drive: &Drive) -> Table {
    TableOptions::new(512).open(drive).unwrap()
}

/// Indices of rows that are not neighbours, and so take a command each.
fn apart(count: usize) -> Vec<i64> {
    (0..).step_by(2).take(count).collect()
}

/// Indices, and room for their rows of 512 bytes, in a device's memory.
pub struct Batch {
    gpu: Gpu,
    indices: DeviceMemory,
    rows: DeviceMemory,
    count: usize,
}

impl Batch {
    pub fn new(device: &Arc<dyn Device>, indices: &[i64]) -> Self {
        Self {
            gpu: Gpu::from_device(device.clone()),
            indices: DeviceMemory::with(device, indices).unwrap(),
            rows: DeviceMemory::with(device, &vec![0u64; 64 * indices.len()]).unwrap(),
            count: indices.len(),
        }
    }

    /// Without `check`, the test must wait for the gather before it drops the batch.
    pub fn gather(&self, table: &Table, stream: Stream, check: bool) -> Result<()> {
        let out = Output::device(self.gpu.clone(), stream, self.rows.address());
        // SAFETY: both are the device's memory, and outlive the gather.
        unsafe { table.gather_raw(self.list(), out, check) }
    }

    /// Writes the rows that the batch holds, as `gather` reads them.
    pub fn scatter(&self, table: &Table, stream: Stream, check: bool) -> Result<()> {
        let rows = Input::device(self.gpu.clone(), stream, self.rows.address());
        // SAFETY: both are the device's memory, and outlive the scatter.
        unsafe { table.scatter_raw(self.list(), rows, check) }
    }

    fn list(&self) -> Indices {
        let (address, count) = (self.indices.address(), self.count as u64);
        Indices { address, count, stride: 8, bytes: 8, signed: true, padding: None }
    }

    pub fn set_indices(&self, indices: &[i64]) {
        self.indices.upload(0, indices).unwrap();
    }

    pub fn fill_rows(&self, word: u64) {
        self.rows.upload(0, &vec![word; 64 * self.count][..]).unwrap();
    }

    pub fn first_words(&self) -> Vec<u64> {
        self.rows.to_vec(0, 64 * self.count).unwrap().into_iter().step_by(64).collect()
    }
}

fn rows_arrive_with_and_without_a_cache(device: &Arc<dyn Device>) {
    let (drive, batch) = (Drive::open("emu:size=1M").unwrap(), Batch::new(device, &[2, 2046, 2]));
    let mut options = TableOptions::new(512);
    let plain = options.offset(8).open(&drive).unwrap();
    let cached = options.cache(1 << 20).open(&drive).unwrap();
    for table in [&plain, &cached] {
        assert_eq!((table.rows(), table.info().unwrap().path), (2047, None));
        batch.gather(table, Stream(0), true).unwrap();
        assert_eq!(batch.first_words(), [1033, 2046 * 512 + 9, 1033]);
        let info = table.info().unwrap();
        // The software controller can write the simulator's memory, but not a GPU's.
        let path = if device.info().is_simulator() { Path::Direct } else { Path::Staged };
        assert!(info.path == Some(path) && info.reason.contains("GPU memory"), "{info:?}");
    }
    batch.gather(&cached, Stream(0), true).unwrap();
    assert_eq!(batch.first_words(), [1033, 2046 * 512 + 9, 1033]);
    let counts = cached.cache_counts().unwrap();
    assert_eq!((counts.misses, counts.hits), (3, 3));
    assert_fails(plain.cache_counts(), "has no cache");
    cached.close().unwrap();
    assert_fails(batch.gather(&cached, Stream(0), true), "the table is closed");
    drive.close().unwrap();
    assert_fails(batch.gather(&plain, Stream(0), true), "the drive is closed");
}

fn an_unchecked_failure_stays_with_its_table(device: &Arc<dyn Device>) {
    let drive = Drive::open("emu:size=1M,error-lba=9").unwrap();
    let (good, other) = (Batch::new(device, &[3]), blocks_of(&drive));
    for (index, words) in [(5000, "index 5000"), (9, "read at block 9 of emu failed")] {
        let (bad, table) = (Batch::new(device, &[index]), blocks_of(&drive));
        bad.gather(&table, Stream(0), false).unwrap();
        good.gather(&other, Stream(0), true).unwrap();
        assert_eq!(good.first_words(), [3 * 512 + 1]);
        other.check().unwrap();
        assert_fails(table.close(), words);
        table.close().unwrap();
    }
    drive.close().unwrap();
}

fn a_gather_does_not_wait_for_one_on_another_stream(device: &Arc<dyn Device>) {
    let table = blocks_of(&Drive::open("emu:late=20@3s").unwrap());
    let (slow, fast) = (Batch::new(device, &apart(32)), Batch::new(device, &[100]));
    let [(one, _), (other, _)] = &[(); 2].map(|()| device.lease_stream().unwrap());
    // This loads the kernel.
    fast.gather(&table, *other, true).unwrap();
    let start = Instant::now();
    slow.gather(&table, *one, false).unwrap();
    thread::sleep(Duration::from_millis(500));
    fast.gather(&table, *other, true).unwrap();
    assert!(start.elapsed() < Duration::from_secs(3));
    table.check().unwrap();
    assert!(start.elapsed() >= Duration::from_secs(3));
    assert!(slow.first_words().into_iter().eq((1..).step_by(1024).take(32)));
}

fn an_interrupt_ends_a_wait_for_a_lost_command(device: &Arc<dyn Device>) {
    let table = blocks_of(&Drive::open("emu:drop=20").unwrap());
    let batch = Batch::new(device, &apart(32));
    Batch::new(device, &[0]).gather(&table, Stream(0), true).unwrap();
    let start = Instant::now();
    let is_late = move || start.elapsed() > Duration::from_millis(500);
    let result = nvm_gpu::interruptible(is_late, || batch.gather(&table, Stream(0), true));
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Aborted);
    assert!(start.elapsed() < Duration::from_secs(15), "the timeout is 30 s");
    batch.gather(&table, Stream(0), true).unwrap();
    assert_eq!(batch.first_words()[31], 62 * 512 + 1);
}

#[test]
fn the_cpu_gathers_any_integers_and_names_a_bad_one() {
    let (table, mut rows) = (blocks_of(&Drive::open("emu:size=1M").unwrap()), [0u64; 128]);
    table.gather_host(&[255u8, 1], &mut rows).unwrap();
    assert_eq!([rows[0], rows[64]], [255 * 512 + 1, 513]);
    let error = table.gather_host(&[1, -1i8], &mut rows).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index);
    assert_fails(table.gather_host(&[1], &mut rows), "the output has 1024 bytes");
}

/// A store to a clean page moves its file's times, and raises no event that would have the file looked at.
#[test]
fn quick_scatters_to_shards_are_not_taken_for_another_program_s() {
    const FOLIO: u64 = 2 << 20;
    let files = [(); 3].map(|()| rig::closed_file_with(&[]));
    for file in &files {
        File::create(file).unwrap().set_len(30 * FOLIO).unwrap();
    }
    fs::read(&files[0]).unwrap();
    let drive = OpenOptions::new().write(true).concat(&files).unwrap();
    let (table, version) = (blocks_of(&drive), || drive.file_sets()[0].version().unwrap());
    let first = version();
    for folio in 0..30 {
        table.scatter_host(&[folio * FOLIO / 512; 2], &[7u64; 128]).unwrap();
        assert_eq!(version().since(&first), Change::Same, "folio {folio}");
    }
}
