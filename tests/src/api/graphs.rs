//! Tables in the simulator's graphs. Python's tests capture them on a GPU.

use std::{fs, sync::Arc, thread, time::Duration};

use nvm_gpu::{Drive, OpenOptions, Table, TableOptions, internals::cuda::Device, raw::Stream};
use nvm_gpu_sim::{Graph, Simulator};

use super::tables::{Batch, blocks_of};
use crate::rig::{self, assert_fails};

fn gathering(device: &Arc<dyn Device>, batch: &Batch, table: &Table) -> Graph {
    Graph::capture(&**device, |stream| batch.gather(table, stream, false)).unwrap()
}

#[test]
fn a_graph_replays_rightly_after_each_kind_of_failure() {
    let (device, drive) =
        (Simulator::with_threads(2), Drive::open("emu:size=1M,error-lba=9").unwrap());
    for table in [blocks_of(&drive), TableOptions::new(512).cache(1 << 16).open(&drive).unwrap()] {
        let batch = Batch::new(&device, &[0, 0]);
        let mut graph = gathering(&device, &batch, &table);
        assert_eq!(batch.first_words(), [0, 0], "a capture runs nothing");
        for (bad, words) in [(9, "read at block 9 of emu failed"), (-1, "index -1, at position 1")]
        {
            batch.set_indices(&[3, bad]);
            graph.start().unwrap();
            assert_fails(table.check(), words);
            batch.set_indices(&[4, 20 + bad]);
            graph.start().unwrap();
            table.check().unwrap();
            assert_eq!(batch.first_words(), [4 * 512 + 1, (20 + bad) as u64 * 512 + 1]);
        }
    }
}

#[test]
fn a_call_that_waits_cannot_be_captured() {
    let (device, table) = (Simulator::with_threads(1), blocks_of(&Drive::open("emu").unwrap()));
    let batch = Batch::new(&device, &[1]);
    assert_fails(
        Graph::capture(&*device, |stream| batch.gather(&table, stream, true)),
        "cannot be captured",
    );
}

#[test]
fn a_graph_keeps_its_drive_until_it_is_destroyed_and_needs_no_check_then() {
    let (device, file) =
        (Simulator::with_threads(1), rig::closed_file_with(&rig::pattern_bytes(0, 4096)));
    let open = || OpenOptions::new().write(true).open(&file);
    let (drive, batch) = (open().unwrap(), Batch::new(&device, &[2]));
    let mut graph = gathering(&device, &batch, &blocks_of(&drive));
    assert_fails(drive.resize(0), "a CUDA graph");
    drive.close().unwrap();
    graph.replay().unwrap();
    assert_eq!(batch.first_words(), [1025]);
    assert_fails(open(), "another writer");
    drop(graph);
    open().unwrap();
}

#[test]
fn the_failure_of_a_destroyed_graph_is_kept() {
    let device = Simulator::with_threads(1);
    let drive = OpenOptions::new().write(true).open("emu:error-lba=9").unwrap();
    let (table, batch) = (blocks_of(&drive), Batch::new(&device, &[9]));
    let mut graph =
        Graph::capture(&*device, |stream| batch.scatter(&table, stream, false)).unwrap();
    graph.start().unwrap();
    drop((graph, table));
    assert_fails(drive.flush(), "write at block 9 of emu failed");
    drive.flush().unwrap();
}

#[test]
fn a_replayed_scatter_reaches_the_file_and_the_cache() {
    let (device, file) = (Simulator::with_threads(2), rig::closed_file_with(&[0; 4096]));
    let drive = OpenOptions::new().write(true).open(&file).unwrap();
    let table = TableOptions::new(512).cache(1 << 16).open(&drive).unwrap();
    let (written, read) = (Batch::new(&device, &[1]), Batch::new(&device, &[1, 2]));
    let step =
        |stream| written.scatter(&table, stream, false).and(read.gather(&table, stream, false));
    let mut graph = Graph::capture(&*device, step).unwrap();
    for word in 1..5 {
        written.fill_rows(word);
        graph.start().unwrap();
        table.flush().unwrap();
        assert_eq!(fs::read(&file).unwrap()[512], word as u8);
        table.check().unwrap();
        assert_eq!(read.first_words(), [word, 0]);
    }
}

#[test]
fn replays_follow_a_rewritten_file_with_no_call_and_the_check_tells_of_it() {
    for has_cache in [false, true] {
        let (device, file) = (Simulator::with_threads(1), rig::closed_file_with(&[0; 4096]));
        let drive = OpenOptions::new().pin(1 << 30).open(&file).unwrap();
        let mut options = TableOptions::new(512);
        let table = if has_cache { options.cache(1 << 16) } else { &options }.open(&drive).unwrap();
        let batch = Batch::new(&device, &[1]);
        batch.gather(&table, Stream(0), true).unwrap();
        let mut graph = gathering(&device, &batch, &table);
        graph.replay().unwrap();
        table.check().unwrap();
        fs::write(&file, [1; 4096]).unwrap();
        thread::sleep(Duration::from_millis(500));
        graph.replay().unwrap();
        assert_eq!(batch.first_words(), [0x0101_0101_0101_0101]);
        assert_fails(table.check(), "has changed");
    }
}
