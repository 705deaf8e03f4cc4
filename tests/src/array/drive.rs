//! An array beside the other users of its drive, and in a scope.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::{
    ArrayOptions, Drive, OpenOptions, Result, TableOptions,
    internals::{
        cuda::{Device, DeviceMemory, Grid},
        engine::ArrayShape,
        queue::{
            QueueConfig,
            sys::{NVM_BAD_BUFFER, NVM_LAYOUT_SHIFT},
        },
        spec::io,
    },
    raw::Stream,
};
use nvm_gpu_sim::{Graph, Simulator};
use zerocopy::FromBytes;

use super::{Player, Scripts, sys::*};
use crate::{
    api::tables::Batch,
    files::sandbox::{Needs, exiting, isolated},
    interposer::{Interposer, Oddities},
    rig,
};

on_simulator_and_gpu![
    a_read_beside_a_writable_array_finds_its_writes,
    a_slow_flush_is_no_timeout,
    launches_that_do_not_wait_run_in_order_and_keep_their_failure,
    a_file_keeps_the_times_that_its_writes_gave_it,
    a_scope_reports_what_its_kernel_ignored_and_ends_in_a_panic,
    dirty_lines_reach_the_file_at_exit,
    a_kernel_of_another_layout_is_refused,
];

#[test]
fn dirty_lines_are_written_back_in_address_order() {
    let (drive, device) = (Interposer::new("", Oddities::default()), Simulator::with_threads(2));
    let shape = ArrayShape { cache_bytes: 8 << 20, writable: true, ..ArrayShape::default() };
    let volume = drive.open(&rig::writable()).unwrap();
    let mut player = Player::new(&device, &volume, &QueueConfig::default(), &shape);
    let (mut scripts, mut lines) = (Scripts::new(64), Vec::from_iter(0..100_000));
    fastrand::Rng::with_seed(1).shuffle(&mut lines);
    for (index, line) in lines[..300].iter().enumerate() {
        scripts.push(index % 64, ARRAY_SET, line * 1024, &[7]);
    }
    player.play(&mut scripts).unwrap();
    player.flush().unwrap();
    let writes = drive.seen(|seen| seen.is_io(io::WRITE));
    assert!(writes.len() == 300 && writes.is_sorted_by_key(|write| write.lba()));
}

fn player(device: &Arc<dyn Device>, drive: &Drive, writable: bool) -> Player {
    let mut options = ArrayOptions::new(4096);
    Player::on(device, rig::queues(drive, device), options.line_size(512).write(writable))
}

/// Sets the first word of the drive.
fn set(player: &mut Player, value: u32) {
    let mut scripts = Scripts::new(1);
    scripts.push(0, ARRAY_WRITE, 0, &[value, 0]);
    player.play(&mut scripts).unwrap();
}

fn a_read_beside_a_writable_array_finds_its_writes(device: &Arc<dyn Device>) {
    let drive = OpenOptions::new().write(true).open("emu:size=1M").unwrap();
    let (mut player, batch) = (player(device, &drive, true), Batch::new(device, &[0]));
    let (table, mut row) = (TableOptions::new(512).open(&drive).unwrap(), [0u64; 64]);
    set(&mut player, 7);
    batch.gather(&table, Stream(0), true).unwrap();
    assert_eq!(batch.first_words(), [7]);
    set(&mut player, 8);
    table.gather_host(&[0], &mut row).unwrap();
    assert_eq!(row[0], 8);
    set(&mut player, 9);
    let in_launch = player.queues.scope(|_| drive.read_at(&mut [0], 0));
    rig::assert_fails(in_launch, "end the launch first");
}

fn launches_that_do_not_wait_run_in_order_and_keep_their_failure(device: &Arc<dyn Device>) {
    let drive = OpenOptions::new().write(true).open("emu:late=2@1s,error-lba=9").unwrap();
    let Player { queues, kernel, mut array, .. } = player(device, &drive, true);
    let memory = DeviceMemory::with(device, &[7u32, 0]).unwrap();
    let scripts = [(ARRAY_SET, 0, 0), (ARRAY_GET, 0, 1), (ARRAY_GET, 9 * 128, 0)].map(
        |(call, first, place)| {
            let mut steps = [array_step::default(); 32];
            steps[0] = array_step { first, place, count: 1, call, ..steps[0] };
            (DeviceMemory::with(device, &steps).unwrap(), device.lease_stream().unwrap())
        },
    );
    let (start, mut launches) = (Instant::now(), Vec::new());
    for (steps, (stream, _)) in &scripts {
        let (array, steps, memory) = (array.descriptor(), steps.address(), memory.address());
        let params = array_params { array, steps, memory, threads: 32, length: 1 };
        // SAFETY: this is the kernel's structure, and all that it names outlives the flush below.
        unsafe {
            queues.begin_async(&[*stream]).unwrap();
            launches.push(kernel.launch(*stream, Grid::covering(32), &params).unwrap());
        }
        queues.end().unwrap();
    }
    assert!(start.elapsed() < Duration::from_secs(1));
    // The failed launch could have been writing.
    rig::assert_fails(array.flush(), "read at block 9 of emu failed");
    assert_eq!(
        (memory.to_vec::<u32>(4, 1).unwrap()[0], array.counts().unwrap().write_backs),
        (7, 1)
    );
    rig::assert_fails(queues.check(), "read at block 9 of emu failed");
    queues.check().unwrap();
}

fn a_slow_flush_is_no_timeout(device: &Arc<dyn Device>) {
    // The first command proves the path, and the second is the flush.
    let mut options = OpenOptions::new();
    let drive = options.write(true).timeout(Duration::from_secs(1)).open("emu:late=2@3s").unwrap();
    let (mut player, start) = (player(device, &drive, true), Instant::now());
    player.close().unwrap();
    assert!(start.elapsed() >= Duration::from_secs(3));
}

fn a_file_keeps_the_times_that_its_writes_gave_it(device: &Arc<dyn Device>) {
    let file = rig::file_with(&[0; 8192]);
    let times = || {
        let file = fs::metadata(&file).unwrap();
        [(file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec())]
    };
    let (before, drive) = (times(), OpenOptions::new().write(true).open(file.path()).unwrap());
    let mut player = player(device, &drive, true);
    player.flush().unwrap();
    assert_eq!(times(), before);
    set(&mut player, 7);
    player.flush().unwrap();
    // A write sets both times at once. Setting one afterwards would part them.
    let [modified, changed] = times();
    assert!(modified > before[0] && modified == changed);
}

/// There a flush is several short kernels, each for a share of the cache.
#[test]
fn a_flush_on_a_gpu_with_a_display_leaves_out_no_line() {
    isolated(Needs::Nothing, || {
        // SAFETY: this process runs no other test.
        unsafe { std::env::set_var("NVM_TEST_GPU_IS", "display") };
        let device = Simulator::with_threads(2);
        let drive = OpenOptions::new().write(true).open("emu:size=40M").unwrap();
        let mut options = ArrayOptions::new(40 << 20);
        options.line_size(65536).write(true);
        let mut player = Player::on(&device, rig::queues(&drive, &device), &options);
        let mut scripts = Scripts::new(40);
        (0..40).for_each(|mib| _ = scripts.push(mib, ARRAY_SET, (mib as u64) << 18, &[7]));
        player.play(&mut scripts).unwrap();
        player.flush().unwrap();
        assert_eq!(player.counts().write_backs, 40);
    });
}

fn a_scope_reports_what_its_kernel_ignored_and_ends_in_a_panic(device: &Arc<dyn Device>) {
    let drive = Drive::open("emu:error-lba=9,latency=20ms").unwrap();
    let Player { mut queues, kernel, array, .. } = player(device, &drive, false);
    let memory = DeviceMemory::with(device, &[0u32]).unwrap();
    let mut get = |first: u64, array: &nvm_gpu::Array, then: fn()| -> Result<u32> {
        let mut steps = [array_step::default(); 32];
        steps[0] = array_step { first, count: 1, call: ARRAY_GET, ..steps[0] };
        let steps = DeviceMemory::with(device, &steps)?;
        let mut launch = None;
        queues.scope(|scope| {
            let array = FromBytes::read_from_bytes(scope.array(array)?.as_bytes()).unwrap();
            let (steps, memory) = (steps.address(), memory.address());
            let params = array_params { array, steps, memory, threads: 32, length: 1 };
            // SAFETY: this is the kernel's structure, and all that it names outlives the scope.
            launch = Some(unsafe { kernel.launch(Stream(0), Grid::covering(32), &params) }?);
            then();
            Result::Ok(())
        })?;
        Ok(memory.to_vec(0, 1)?[0])
    };
    rig::assert_fails(get(9 * 128, &array, || {}), "read at block 9 of emu failed");
    assert!(panic::catch_unwind(AssertUnwindSafe(|| get(0, &array, || panic!()))).is_err());
    assert_eq!(get(128, &array, || {}).unwrap(), 513);
    rig::assert_fails(get(0, &player(device, &drive, false).array, || {}), "another's");
}

fn dirty_lines_reach_the_file_at_exit(device: &Arc<dyn Device>) {
    let ended = exiting(&[0; 4096], |path| {
        let mut player = player(device, &OpenOptions::new().write(true).open(path).unwrap(), true);
        let mut scripts = Scripts::new(1);
        scripts.push(0, ARRAY_SET, 1, &[7]);
        player.play(&mut scripts).unwrap();
        assert_eq!(fs::read(path).unwrap()[4], 0);
        std::process::exit(0)
    });
    assert_eq!((ended.content[4], &*ended.errors), (7, ""));
}

/// The parameters of a launch in which one thread makes `call` on the first item, and their memory.
fn one_step(player: &Player, call: array_call) -> (array_params, [DeviceMemory; 2]) {
    let mut steps = [array_step::default(); 32];
    steps[0] = array_step { count: 1, call, ..steps[0] };
    let steps = DeviceMemory::with(&player.device, &steps).unwrap();
    let item = DeviceMemory::with(&player.device, &[0u32]).unwrap();
    let array = player.array.descriptor();
    let params = array_params {
        array,
        steps: steps.address(),
        memory: item.address(),
        threads: 32,
        length: 1,
    };
    (params, [steps, item])
}

fn a_kernel_of_another_layout_is_refused(device: &Arc<dyn Device>) {
    let player = player(device, &OpenOptions::new().write(true).open("emu").unwrap(), true);
    let (mut params, [steps, _item]) = one_step(&player, ARRAY_SET);
    params.array.drive.owner += 1 << NVM_LAYOUT_SHIFT;
    // SAFETY: this is the kernel's structure, and all that it names outlives the call.
    let ran = unsafe { player.queues.run(&player.kernel, Grid::covering(32), &params, None) };
    rig::assert_fails(ran, "headers");
    assert_eq!(steps.to_vec::<array_step>(0, 1).unwrap()[0].status, NVM_BAD_BUFFER);
}

#[test]
fn a_replayed_kernel_s_lines_are_flushed_and_outlive_their_array() {
    let (device, file) = (Simulator::with_threads(1), rig::file_with(&[0; 4096]));
    let drive = OpenOptions::new().write(true).open(file.path()).unwrap();
    let mut player = player(&device, &drive, true);
    let (params, [_steps, item]) = one_step(&player, ARRAY_SET);
    // SAFETY: this is the kernel's structure, and all that it names outlives the graph.
    let launch = |stream| unsafe {
        player.queues.begin_async(&[stream])?;
        player.kernel.launch(stream, Grid::covering(32), &params)?;
        player.queues.end()
    };
    let mut graph = Graph::capture(&*device, launch).unwrap();
    for value in 1..4u32 {
        item.upload(0, &[value][..]).unwrap();
        graph.start().unwrap();
        player.flush().unwrap();
        assert_eq!(fs::read(&file).unwrap()[0], value as u8);
    }
    player.close().unwrap();
    graph.replay().unwrap();
}

#[test]
fn an_array_follows_a_writer_that_keeps_a_mapping() {
    for folder in ["/dev/shm", "/var/tmp"] {
        let file = tempfile::NamedTempFile::new_in(folder).unwrap();
        fs::write(&file, [0; 4096]).unwrap();
        // SAFETY: nothing else changes the file's length.
        let mut mapping = unsafe { memmap2::MmapMut::map_mut(file.as_file()) }.unwrap();
        mapping[0] = 1;
        let mut player =
            player(&Simulator::with_threads(1), &Drive::open(file.path()).unwrap(), false);
        for value in 1..4 {
            mapping[0] = value;
            let mut scripts = Scripts::new(1);
            let step = scripts.push(0, ARRAY_GET, 0, &[0]);
            match player.play(&mut scripts) {
                Ok(_) => assert_eq!(scripts.items(&step), [u32::from(value)], "{folder}"),
                failed => rig::assert_fails(failed, "has changed"),
            }
        }
    }
}
