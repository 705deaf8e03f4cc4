//! Lists whose files fail or stall. The batch gets the cause, and the next one works.

use std::{
    fs::{self, File},
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use nix::libc;
use nvm_gpu::{
    ErrorKind, OpenOptions, PageCache, Table, TableOptions, internals::cuda::Device, raw::Stream,
};
use nvm_gpu_sim::{Graph, Simulator};
use tempfile::TempPath;

use super::{Rows, evict_from, gather, rows_in};
use crate::{
    files::{call_faults::CallFaults, eventually},
    rig::{self, assert_fails},
};

on_simulator_and_gpu![
    a_failed_call_fails_its_own_batch_with_its_errno,
    a_stalled_read_holds_up_no_cached_rows,
    a_stalled_read_ends_at_the_timeout_or_an_interrupt,
    a_stalled_write_never_lands_on_a_later_one,
    a_scatter_to_a_truncated_file_is_an_error_and_no_signal,
];

const ROW: usize = 512;
const CACHED: [u64; 3] = [1, 700, 4000];
const UNCACHED: [u64; 3] = [5000, 9000, 16000];

/// A table whose first quarter is cached, and whose system calls can be held up or made to fail.
struct Faulty {
    table: Table,
    model: Vec<u8>,
    file: TempPath,
    calls: Arc<CallFaults>,
}

impl Faulty {
    fn new(timeout: Duration) -> Self {
        let model = rig::random_bytes(1, 8 << 20);
        let file = rig::closed_file_with(&model);
        evict_from(&file, 2 << 20);
        let mut options = OpenOptions::new();
        options.write(true).timeout(timeout).threads(2).page_cache(PageCache::Bypass);
        let drive = options.open(&file).unwrap();
        let calls = CallFaults::of(&drive);
        let table = TableOptions::new(ROW as u64).open(&drive).unwrap();
        Self { table, model, file, calls }
    }

    #[track_caller]
    fn assert_gives(&self, device: &Arc<dyn Device>, indices: &[u64]) {
        assert!(
            gather(device, &self.table, indices).unwrap() == rows_in(&self.model, ROW, indices)
        );
    }
}

fn a_failed_call_fails_its_own_batch_with_its_errno(device: &Arc<dyn Device>) {
    let faulty = Faulty::new(rig::TIMEOUT);
    faulty.calls.fails.store(true, SeqCst);
    // One list, and all of a ring's.
    for indices in [UNCACHED.to_vec(), Vec::from_iter(0..16384)] {
        let error = gather(device, &faulty.table, &indices).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EIO), "{error}");
        faulty.assert_gives(device, &CACHED);
    }
    let error = Rows::of(device, &faulty.table, &UNCACHED).scatter(&faulty.table).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO), "{error}");
    faulty.calls.fails.store(false, SeqCst);
    faulty.assert_gives(device, &UNCACHED);
}

fn a_stalled_read_holds_up_no_cached_rows(device: &Arc<dyn Device>) {
    let faulty = Faulty::new(rig::TIMEOUT);
    let [slow, fast] = [UNCACHED, CACHED].map(|it| Rows::of(device, &faulty.table, &it));
    let [(one, _), (other, _)] = &[(); 2].map(|()| device.lease_stream().unwrap());
    // This loads the kernels and makes both rings, which may wait for a kernel that is running.
    for stream in [one, other] {
        slow.gather(&faulty.table, *stream, false).unwrap();
    }
    faulty.table.check().unwrap();
    faulty.calls.is_held.store(true, SeqCst);
    slow.gather(&faulty.table, *one, false).unwrap();
    thread::sleep(Duration::from_millis(100));
    fast.gather(&faulty.table, *other, true).unwrap();
    assert!(fast.to_vec() == rows_in(&faulty.model, ROW, &CACHED));
    faulty.calls.is_held.store(false, SeqCst);
    faulty.table.check().unwrap();
    assert!(slow.to_vec() == rows_in(&faulty.model, ROW, &UNCACHED));
}

fn a_stalled_read_ends_at_the_timeout_or_an_interrupt(device: &Arc<dyn Device>) {
    let cases = [(Duration::from_secs(1), ErrorKind::Timeout), (rig::TIMEOUT, ErrorKind::Aborted)];
    for (timeout, kind) in cases {
        let faulty = Faulty::new(timeout);
        let rows = Rows::of(device, &faulty.table, &UNCACHED);
        faulty.assert_gives(device, &CACHED);
        faulty.calls.is_held.store(true, SeqCst);
        let start = Instant::now();
        let interrupts = move || kind == ErrorKind::Aborted && start.elapsed().as_millis() > 300;
        let result =
            nvm_gpu::interruptible(interrupts, || rows.gather(&faulty.table, Stream(0), true));
        assert_eq!(result.unwrap_err().kind(), kind);
        assert!(start.elapsed() < rig::TIMEOUT / 2);
        faulty.assert_gives(device, &CACHED);
        faulty.calls.is_held.store(false, SeqCst);
        faulty.assert_gives(device, &UNCACHED);
        assert!(rows.to_vec() == [0xee; 3 * ROW], "the late read must not reach the old output");
    }
}

fn a_stalled_write_never_lands_on_a_later_one(device: &Arc<dyn Device>) {
    let Faulty { table, file, calls, .. } = &Faulty::new(Duration::from_secs(1));
    let [old, new] = [1, 2].map(|byte| Rows::with(device, &[9000], &[byte; ROW]));
    calls.is_held.store(true, SeqCst);
    assert_fails(old.scatter(table), "a call to the file system has not returned");
    assert_fails(new.scatter(table), "a call to the file system has not returned");
    assert_fails(table.scatter_host(&[9000], &[2u8; ROW]), "has not returned");
    calls.is_held.store(false, SeqCst);
    eventually(|| new.scatter(table).ok());
    thread::sleep(Duration::from_millis(200));
    assert!(rows_in(&fs::read(file).unwrap(), ROW, &[9000]) == [2; ROW]);
}

fn a_scatter_to_a_truncated_file_is_an_error_and_no_signal(device: &Arc<dyn Device>) {
    let file = rig::closed_file_with(&[0; 64 * ROW]);
    let drive = OpenOptions::new().write(true).open(&file).unwrap();
    let table = TableOptions::new(ROW as u64).open(&drive).unwrap();
    let rows = Rows::of(device, &table, &[1, 60]);
    rows.scatter(&table).unwrap();
    File::options().write(true).open(&file).unwrap().set_len(4096).unwrap();
    assert_fails(rows.scatter(&table), "is now 4096 bytes");
    assert_eq!(fs::metadata(&file).unwrap().len(), 4096);
}

/// The simulator ends a kernel that runs for three seconds, where it plays a GPU with a display.
#[test]
fn the_stream_waits_for_the_disk_and_no_kernel_does_in_a_graph_either() {
    let (device, faulty) =
        (Simulator::lesser(|gpu| gpu.watchdog = true), Faulty::new(rig::TIMEOUT));
    let [called, replayed] = [(); 2].map(|()| Rows::of(&device, &faulty.table, &UNCACHED));
    let gather = |stream| replayed.gather(&faulty.table, stream, false);
    let mut graph = Graph::capture(&*device, gather).unwrap();
    faulty.calls.is_held.store(true, SeqCst);
    graph.start().unwrap();
    called.gather(&faulty.table, device.lease_stream().unwrap().0, false).unwrap();
    thread::sleep(Duration::from_millis(3200));
    faulty.calls.is_held.store(false, SeqCst);
    faulty.table.check().unwrap();
    for rows in [called, replayed] {
        assert!(rows.to_vec() == rows_in(&faulty.model, ROW, &UNCACHED));
    }
}

#[test]
fn a_graph_replays_rightly_after_a_failed_list() {
    let (device, faulty) = (Simulator::with_threads(1), Faulty::new(rig::TIMEOUT));
    let rows = Rows::of(&device, &faulty.table, &UNCACHED);
    let mut graph = Graph::capture(&*device, |it| rows.gather(&faulty.table, it, false)).unwrap();
    faulty.calls.fails.store(true, SeqCst);
    graph.replay().unwrap();
    assert_eq!(faulty.table.check().unwrap_err().raw_os_error(), Some(libc::EIO));
    faulty.calls.fails.store(false, SeqCst);
    graph.replay().unwrap();
    faulty.table.check().unwrap();
    assert!(rows.to_vec() == rows_in(&faulty.model, ROW, &UNCACHED));
}
