//! The host's write-backs of an array on a file, which go by list.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Duration,
};

use fastrand::Rng;
use nvm_gpu::{ArrayOptions, Drive, ErrorKind, OpenOptions, PageCache, internals::cuda::Device};
use nvm_gpu_sim::Simulator;
use zerocopy::IntoBytes;

use super::{Player, Scripts, sys::*};
use crate::{
    files::{
        call_faults::CallFaults,
        evict,
        sandbox::{Mount, Needs, isolated},
    },
    rig,
};

on_simulator_and_gpu![
    write_backs_agree_with_a_model,
    more_lines_than_one_list_has_are_all_written_once,
    a_failed_list_loses_no_line,
    a_stalled_list_loses_no_line,
];

const LINE: usize = 512;
const LINE_ITEMS: usize = LINE / 4;

/// An array of the whole drive, which fits its cache.
fn player(device: &Arc<dyn Device>, drive: &Drive) -> Player {
    let mut options = ArrayOptions::new(drive.size());
    Player::on(device, rig::queues(drive, device), options.line_size(LINE as u64).write(true))
}

/// Sets the first item of each of `lines`.
fn set(player: &mut Player, lines: &[usize], value: u32) {
    let mut scripts = Scripts::new(lines.len().div_ceil(8));
    for (index, line) in lines.iter().enumerate() {
        scripts.push(index / 8, ARRAY_SET, (line * LINE_ITEMS) as u64, &[value]);
    }
    player.play(&mut scripts).unwrap();
}

/// The first byte of each of `lines` in the file.
fn stored(path: &Path, lines: &[usize]) -> Vec<u8> {
    let content = fs::read(path).unwrap();
    lines.iter().map(|line| content[line * LINE]).collect()
}

fn write_backs_agree_with_a_model(device: &Arc<dyn Device>) {
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        // Neither the file nor the array ends at a block.
        let mut model = rig::random_bytes(seed, 4 * random.usize(20_000..30_000));
        let file = rig::closed_file_with(&model);
        let drive = OpenOptions::new().write(true).open(&file).unwrap();
        let offset = 4 * random.usize(..3000);
        let items =
            (model.len() - offset) / 4 - if random.bool() { random.usize(..3000) } else { 0 };
        let line = 512 << random.u32(..6);
        let mut options = ArrayOptions::new(line << random.u32(3..9));
        options.offset(offset as u64).size(4 * items as u64).line_size(line).write(true);
        let mut player = Player::on(device, rig::queues(&drive, device), &options);
        for round in 0..3 {
            let mut scripts = Scripts::new(32);
            let share = items / 32;
            for thread in 0..32 {
                let values = Vec::from_iter((0..random.usize(1..share)).map(|_| random.u32(..)));
                let first = if thread == 31 { items - values.len() } else { thread * share };
                scripts.push(thread, ARRAY_WRITE, first as u64, &values);
                model[offset + 4 * first..][..4 * values.len()].copy_from_slice(values.as_bytes());
            }
            player.play(&mut scripts).unwrap();
            match round {
                0 => drive.read_at(&mut [0], offset as u64).unwrap(),
                1 => player.flush().unwrap(),
                _ => player.close().unwrap(),
            }
            assert!(fs::read(&file).unwrap() == model, "round {round} of seed {seed}");
        }
        let reason = drive.info().unwrap().reason;
        assert!(reason.contains("list"), "{reason}");
    }
}

fn more_lines_than_one_list_has_are_all_written_once(device: &Arc<dyn Device>) {
    let lines = Vec::from_iter(0..11 * device.info().resident_threads.min(32768) as usize);
    let file = rig::closed_file_with(&vec![0; lines.len() * LINE]);
    let mut player = player(device, &OpenOptions::new().write(true).open(&file).unwrap());
    set(&mut player, &lines, 7);
    for _ in 0..2 {
        player.flush().unwrap();
        assert!(stored(&file, &lines).iter().all(|&byte| byte == 7));
        assert_eq!(player.counts().write_backs, lines.len() as u64);
    }
}

const LINES: [usize; 3] = [1, 5000, 16000];

/// Opens a file that is not cached, so that each write takes a system call.
fn open_uncached(path: &Path, timeout: Duration) -> Drive {
    evict(&File::open(path).unwrap(), 0);
    let mut options = OpenOptions::new();
    options.write(true).timeout(timeout).page_cache(PageCache::Bypass).open(path).unwrap()
}

fn a_failed_list_loses_no_line(device: &Arc<dyn Device>) {
    let file = rig::closed_file_with(&vec![0; 8 << 20]);
    let drive = open_uncached(&file, rig::TIMEOUT);
    let calls = CallFaults::of(&drive);
    let mut player = player(device, &drive);
    set(&mut player, &LINES, 7);
    calls.fails.store(true, SeqCst);
    rig::assert_fails(drive.read_at(&mut [0], 0), "Input/output error");
    assert_eq!(player.counts().write_backs, 0);
    calls.fails.store(false, SeqCst);
    rig::assert_fails(player.flush(), "a write-back of an array failed since its last flush");
    player.flush().unwrap();
    assert_eq!((stored(&file, &LINES), player.counts().write_backs), (vec![7; 3], 3));
}

fn a_stalled_list_loses_no_line(device: &Arc<dyn Device>) {
    let file = rig::closed_file_with(&vec![0; 8 << 20]);
    let drive = open_uncached(&file, Duration::from_secs(1));
    let calls = CallFaults::of(&drive);
    let mut player = player(device, &drive);
    set(&mut player, &LINES, 1);
    calls.is_held.store(true, SeqCst);
    for _ in 0..2 {
        assert_eq!(player.flush().unwrap_err().kind(), ErrorKind::Timeout);
    }
    calls.is_held.store(false, SeqCst);
    // The stalled writes land while no call is running, and must not pass for another program's.
    thread::sleep(Duration::from_millis(200));
    set(&mut player, &LINES[..1], 2);
    player.flush().unwrap();
    assert_eq!(stored(&file, &LINES), [2, 1, 1]);
    File::options().write(true).open(&file).unwrap().write_all_at(&[3], 0).unwrap();
    rig::assert_fails(player.queues.scope(|_| Ok(())), "has changed since it was cached");
}

#[test]
#[ignore = "needs the right to mount; scripts/test.sh runs it where it can"]
fn with_mounts_a_full_disk_costs_only_the_lines_that_need_room() {
    isolated(Needs::Tmpfs, || {
        let mount = Mount::tmpfs(2 << 20);
        let path = mount.sparse_file(4 << 20);
        // The first half is a hole, and the second takes all the room.
        let file = File::options().write(true).open(&path).unwrap();
        file.write_all_at(&vec![0; 2 << 20], 2 << 20).unwrap();
        drop(file);
        let drive = OpenOptions::new().write(true).open(&path).unwrap();
        let mut player = player(&Simulator::with_threads(1), &drive);
        let mut scripts = Scripts::new(32);
        let lines = Vec::from_iter([0, 8, 16].into_iter().chain(4096..6000));
        for (index, line) in lines.iter().enumerate() {
            scripts.push(index % 32, ARRAY_WRITE, (line * LINE_ITEMS) as u64, &[7; LINE_ITEMS]);
        }
        player.play(&mut scripts).unwrap();
        let error = player.close().unwrap_err().to_string();
        assert!(error.contains("3 dirty lines") && error.contains("No space left"), "{error}");
        assert!(stored(&path, &lines[3..]).iter().all(|&byte| byte == 7));
    });
}
