//! One promise of an array at a time.

use std::{
    cell::RefCell,
    fs,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use nix::errno::Errno;
use nvm_gpu::{
    OpenOptions, Queues,
    internals::{
        cuda::Device,
        engine::ArrayShape,
        file::Action,
        queue::{QueueConfig, sys::*},
        volume::Volume,
    },
};
use tempfile::NamedTempFile;
use zerocopy::IntoBytes;

use super::{Player, Scripts, sys::*};
use crate::{
    interleavings::{seeded, seeds},
    rig,
};

on_simulator_and_gpu![
    threads_that_miss_on_one_line_share_one_read,
    an_array_that_fits_its_cache_is_read_once,
    prefetches_that_nobody_waits_for_end_with_the_launch,
    a_failed_read_is_never_cached,
    a_set_of_stuck_lines_fails_a_miss_and_keeps_them,
    a_failed_write_back_fails_the_next_flush_and_no_more,
    refusals_reach_the_thread_and_the_host,
    a_file_is_written_by_a_flush_and_by_a_drop,
    a_changed_file_fails_the_next_launch,
    a_write_just_after_ours_is_noticed_and_a_rename_is_no_change,
    a_writable_array_has_its_blocks_to_itself,
    metadata_does_not_grow_with_the_data,
];

/// The items of a line.
const LINE: u64 = 128;

fn shape(slots: u64, writable: bool) -> ArrayShape {
    ArrayShape { cache_bytes: slots * 512, line_bytes: Some(512), writable, ..Default::default() }
}

fn player(device: &Arc<dyn Device>, drive: &Volume, shape: &ArrayShape) -> Player {
    let options = QueueConfig { threads: 256, timeout: rig::TIMEOUT, ..QueueConfig::default() };
    Player::new(device, drive, &options, shape)
}

/// One step for each thread, at the item that `place` gives it.
fn each(threads: u64, call: array_call, place: impl Fn(u64) -> u64) -> Scripts {
    let mut scripts = Scripts::new(threads as usize);
    for thread in 0..threads {
        scripts.push(thread as usize, call, place(thread), &[thread as u32]);
    }
    scripts
}

/// They must all be at even items, which hold the low half of the pattern's words.
fn assert_pattern(scripts: &Scripts) {
    for step in scripts.all() {
        assert_eq!(
            (step.status, scripts.items(step)),
            (NVM_OK, &[(4 * step.first + 1) as u32][..])
        );
    }
}

fn threads_that_miss_on_one_line_share_one_read(device: &Arc<dyn Device>) {
    let mut player = player(device, &rig::open_for(device, "emu:latency=5ms"), &shape(8, false));
    let mut scripts = each(512, ARRAY_GET, |thread| thread % 4 * 77 * LINE + thread % 64 * 2);
    player.play(&mut scripts).unwrap();
    assert_pattern(&scripts);
    let counts = player.counts();
    assert_eq!((counts.misses, counts.hits, counts.evictions), (4, 508, 0));
}

fn an_array_that_fits_its_cache_is_read_once(device: &Arc<dyn Device>) {
    // The last is the start of a longer array, whose lookups take the general path.
    for (lines, length) in [(8, 8), (24, 24), (296, 296), (512, 512), (296, 1000)] {
        let shape = ArrayShape { bytes: Some(length * 512), ..shape(lines, false) };
        let mut player = player(device, &rig::open_for(device, "emu"), &shape);
        for pass in 0..3 {
            let mut scripts = each(lines, ARRAY_GET, |thread| thread * LINE);
            player.play(&mut scripts).unwrap();
            assert_pattern(&scripts);
            assert_eq!((player.counts().misses, player.counts().hits), (lines, lines * pass));
        }
    }
}

#[test]
fn in_no_interleaving_is_one_that_fits_written_back_early() {
    for seed in seeds(60) {
        let (device, drive) = seeded(seed, "reorder=1");
        let shape = ArrayShape { bytes: Some(16 * 512), ..shape(16, true) };
        let mut player = player(&device, &drive, &shape);
        // Each launch leaves dirty lines beside the empty slots that the next fills.
        for first in (0..16).step_by(2) {
            let place = |thread| (first + thread % 2) * LINE + thread;
            player.play(&mut each(LINE, ARRAY_SET, place)).unwrap();
        }
        assert_eq!((player.counts().misses, player.counts().write_backs), (16, 0), "seed {seed}");
    }
}

fn prefetches_that_nobody_waits_for_end_with_the_launch(device: &Arc<dyn Device>) {
    let mut player =
        player(device, &rig::open_for(device, "emu:latency=20ms"), &shape(1024, false));
    player.play(&mut each(100, ARRAY_PREFETCH, |thread| thread * LINE)).unwrap();
    assert_eq!(player.counts().misses, 100);
    let mut scripts = each(100, ARRAY_GET, |thread| thread * LINE);
    player.play(&mut scripts).unwrap();
    assert_pattern(&scripts);
    assert_eq!((player.counts().misses, player.counts().hits), (100, 100));
}

fn a_failed_read_is_never_cached(device: &Arc<dyn Device>) {
    let mut player = player(device, &rig::open_for(device, "emu:error-lba=3"), &shape(8, false));
    rig::assert_fails(player.play(&mut each(1, ARRAY_PREFETCH, |_| 3 * LINE)), "read at block 3");
    for _ in 0..2 {
        let (mut scripts, before) = (each(200, ARRAY_GET, |_| 3 * LINE), player.counts().misses);
        rig::assert_fails(player.play(&mut scripts), "read at block 3 of emu failed");
        for (thread, step) in (0..).zip(scripts.all()) {
            assert_eq!(
                (step.status, scripts.items(step)),
                (0x4281 << 8 | NVM_DRIVE_ERROR, &[thread][..])
            );
        }
        assert!(player.counts().misses > before);
    }
}

/// A file of 64 lines, whose writes fail while the flag is set.
fn full_disk() -> (NamedTempFile, Volume, Arc<AtomicBool>) {
    let file = rig::file_with(&rig::pattern_bytes(0, 64 * 512));
    let drive = rig::open(file.path(), &rig::writable());
    let full = Arc::new(AtomicBool::new(true));
    let fails = full.clone();
    drive.file_sets().next().unwrap().intercept(Box::new(move |action| {
        let refused = matches!(action, Action::Write { .. }) && fails.load(Relaxed);
        if refused { Err(Errno::ENOSPC.into()) } else { Ok(usize::MAX) }
    }));
    (file, drive, full)
}

fn a_set_of_stuck_lines_fails_a_miss_and_keeps_them(device: &Arc<dyn Device>) {
    let (file, drive, full) = full_disk();
    let mut player = player(device, &drive, &shape(8, true));
    player.play(&mut each(8, ARRAY_SET, |thread| thread * LINE)).unwrap();
    let mut scripts = each(40, ARRAY_GET, |thread| (8 + thread) * LINE);
    rig::assert_fails(player.play(&mut scripts), "write at block");
    assert!(scripts.all().all(|step| step.status & 0xff == NVM_DRIVE_ERROR));
    rig::assert_fails(player.flush(), "write at block");
    assert_eq!(player.counts().write_backs, 0);

    full.store(false, Relaxed);
    player.play(&mut scripts).unwrap();
    assert_pattern(&scripts);
    // Once one slot is free, the other lines may stay until a flush.
    assert!(player.counts().write_backs > 0);
    player.flush().unwrap();
    assert_eq!(player.counts().write_backs, 8);
    let bytes = fs::read(&file).unwrap();
    assert!((0..8).all(|line| bytes[line * 512..][..4] == (line as u32).to_le_bytes()));
}

fn a_failed_write_back_fails_the_next_flush_and_no_more(device: &Arc<dyn Device>) {
    for by in ["the host", "a kernel", "closing"] {
        let (file, drive, full) = full_disk();
        let mut player = player(device, &drive, &shape(8, true));
        player.play(&mut each(1, ARRAY_SET, |_| 2)).unwrap();
        // The reads go round the line that they cannot evict.
        let mut scripts = each(40, ARRAY_GET, |thread| (8 + thread) * LINE);
        rig::assert_fails(player.play(&mut scripts), "write at block 0");
        assert_pattern(&scripts);

        full.store(false, Relaxed);
        let mut flush = || match by {
            "the host" => player.flush(),
            _ => {
                let mut scripts = each(1, ARRAY_FLUSH, |_| 0);
                let result = player.play(&mut scripts).map(drop);
                assert_eq!(scripts.steps[0][0].status != NVM_OK, result.is_err());
                result
            }
        };
        if by != "closing" {
            rig::assert_fails(flush(), "a write-back of an array failed since its last flush");
            assert_eq!(fs::read(&file).unwrap()[8..12], [0; 4], "{by}");
            flush().unwrap();
        }
        player.close().unwrap();
        assert_eq!(fs::read(&file).unwrap()[8..12], [0; 4], "{by}");
    }
}

fn refusals_reach_the_thread_and_the_host(device: &Arc<dyn Device>) {
    let drive = rig::open_for(device, "emu");
    let window = ArrayShape { bytes: Some(402), ..shape(8, false) };
    let cases = [
        (
            0,
            ARRAY_GET,
            100,
            NVM_BAD_RANGE,
            "item 100 was refused: the array has 100 items of 4 bytes",
        ),
        (0, ARRAY_READ, u64::MAX, NVM_BAD_RANGE, "the array has 100 items"),
        (0, ARRAY_FOR_EACH, 100, NVM_BAD_RANGE, "the array has 100 items"),
        (0, ARRAY_SET, 0, NVM_READ_ONLY, "the array is not writable"),
        (2, ARRAY_GET, 0, NVM_BAD_ALIGNMENT, "not aligned for items of 4 bytes"),
    ];
    for (offset, call, item, code, words) in cases {
        let mut player = player(device, &drive, &ArrayShape { offset, ..window });
        let mut scripts = each(32, call, |_| item);
        rig::assert_fails(player.play(&mut scripts), words);
        assert!(scripts.all().all(|step| step.status == code));
        player.play(&mut each(32, ARRAY_PREFETCH, |_| u64::MAX)).unwrap();
        assert_eq!(player.counts().misses, 0);
    }
}

fn a_file_is_written_by_a_flush_and_by_a_drop(device: &Arc<dyn Device>) {
    // Its last block is not whole.
    let mut model = rig::random_bytes(1, 20 * 512 + 100);
    let file = rig::file_with(&model);
    let mut player = player(device, &rig::open(file.path(), &rig::writable()), &shape(32, true));
    let mut write = |player: &mut Player, first: usize| {
        let mut scripts = each(21, ARRAY_SET, |thread| thread * LINE + first as u64);
        player.play(&mut scripts).unwrap();
        assert!(fs::read(&file).unwrap() == model);
        for line in 0..21 {
            model[line * 512 + 4 * first..][..4].copy_from_slice((line as u32).as_bytes());
        }
        model.clone()
    };
    let wanted = write(&mut player, 0);
    player.flush().unwrap();
    assert!(fs::read(&file).unwrap() == wanted);
    let wanted = write(&mut player, 1);
    player.play(&mut each(1, ARRAY_FLUSH, |_| 0)).unwrap();
    assert!(fs::read(&file).unwrap() == wanted);
    let wanted = write(&mut player, 24);
    drop(player);
    assert!(fs::read(&file).unwrap() == wanted);
}

fn a_changed_file_fails_the_next_launch(device: &Arc<dyn Device>) {
    for writable in [false, true] {
        let file = rig::file_with(&[0; 8192]);
        let mut player =
            player(device, &rig::open(file.path(), &rig::writable()), &shape(16, writable));
        let mut scripts =
            each(3, if writable { ARRAY_SET } else { ARRAY_GET }, |thread| thread * LINE);
        player.play(&mut scripts).unwrap();
        fs::write(&file, [1; 8192]).unwrap();
        for _ in 0..2 {
            rig::assert_fails(player.play(&mut scripts), "has changed since it was cached");
        }
        match writable {
            true => rig::assert_fails(player.close(), "3 dirty lines, which are lost"),
            false => player.close().unwrap(),
        }
        assert_eq!(fs::read(&file).unwrap(), [1; 8192]);
        player.array = player.queues.array(&shape(16, false).into()).unwrap();
        let mut scripts = each(1, ARRAY_GET, |_| 0);
        player.play(&mut scripts).unwrap();
        assert_eq!(scripts.memory[1], 0x0101_0101);
    }
}

fn a_write_just_after_ours_is_noticed_and_a_rename_is_no_change(device: &Arc<dyn Device>) {
    let file = rig::file_with(&[0; 8192]);
    let drive = OpenOptions::new().write(true).open(file.path()).unwrap();
    let launch = |queues: &mut Queues<()>, meanwhile: &dyn Fn()| {
        queues.scope(|_| {
            meanwhile();
            nvm_gpu::Result::Ok(())
        })
    };
    let mut queues = rig::queues(&drive, device);
    let half = ArrayShape { bytes: Some(4096), ..shape(8, false) };
    let mut is_noticed = |change: &dyn Fn()| {
        let array = queues.array(&half.into()).unwrap();
        change();
        let result = launch(&mut queues, &|| {});
        array.close().unwrap();
        result.is_err_and(|error: nvm_gpu::Error| error.message().contains("has changed"))
    };
    let ours = || drive.write_at(&[1; 512], 4096).unwrap();
    let theirs = || file.as_file().write_all_at(&[2], 0).unwrap();
    for _ in 0..5 {
        assert!(!is_noticed(&ours));
        theirs();
        assert!(is_noticed(&theirs));
        assert!(is_noticed(&|| [&ours as &dyn Fn(), &theirs].iter().for_each(|write| write())));
    }
    // Another launch on this writable drive is under way, but writes nothing.
    let other = RefCell::new(rig::queues(&drive, device));
    assert!(is_noticed(&|| launch(&mut other.borrow_mut(), &theirs).unwrap()));
    assert!(!is_noticed(&|| drop(rig::file_with(&[0; 8192]).persist(file.path()).unwrap())));
}

fn a_writable_array_has_its_blocks_to_itself(device: &Arc<dyn Device>) {
    let drive = OpenOptions::new().write(true).open("emu:size=1M").unwrap();
    let [one, other] = [(); 2].map(|()| rig::queues(&drive, device));
    let part = |offset, bytes, writable| -> nvm_gpu::ArrayOptions {
        ArrayShape { offset, bytes: Some(bytes), ..shape(8, writable) }.into()
    };
    let _first = one.array(&part(0, 1000, true)).unwrap();
    for writable in [false, true] {
        rig::assert_fails(other.array(&part(1000, 8, writable)), "would share blocks of emu");
    }
    let _readers = [&one, &other].map(|queues| queues.array(&part(1024, 512, false)).unwrap());
    rig::assert_fails(one.array(&part(1024, 8, true)), "would share blocks of emu");
    rig::assert_fails(drive.write_at(&[0; 2], 1535), "an array caches them");
    drive.write_at(&[0; 2], 1536).unwrap();
    one.close().unwrap();
    other.array(&part(0, 1024, true)).unwrap();
}

fn metadata_does_not_grow_with_the_data(device: &Arc<dyn Device>) {
    let drive = rig::open_for(device, "emu:size=64T");
    let mut player = player(device, &drive, &shape(24, false));
    let (array, last) = (player.array.descriptor(), (64 << 40) / 4 - 2);
    assert!(array.slots.bytes == 24 * 512 && array.line_ios - array.sets == 3 * 128);
    let mut scripts = each(256, ARRAY_GET, |thread| last - thread * 68_719_476_734);
    player.play(&mut scripts).unwrap();
    assert_pattern(&scripts);
}
