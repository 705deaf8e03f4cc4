//! Every wait of the device header ends, and says why.

use std::{
    cell::Cell,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::internals::{
    cuda::Device,
    queue::{QueueConfig, sys::*},
    volume::VolumeOptions,
};

use crate::{
    rig,
    script::{Player, Scope, Script, checksum, step, sys::*, wait},
};

/// Makes tests of each function that takes a device and a scope.
macro_rules! at_each_scope {
    ($($name:ident),* $(,)?) => {
        at_each_scope!(device_scope, Scope::Device; $($name),*);
        at_each_scope!(block_scope, Scope::Block(64); $($name),*);
    };
    ($module:ident, $scope:expr; $($name:ident),*) => {
        mod $module {
            use super::{Arc, Device, Scope};

            $(fn $name(device: &Arc<dyn Device>) {
                super::$name(device, $scope);
            })*

            on_simulator_and_gpu![$($name),*];
        }
    };
}

at_each_scope![
    bad_requests_are_refused_before_submission,
    a_failed_command_fails_its_own_request,
    a_lost_command_times_out_and_the_queues_serve_again,
    a_full_queue_that_never_moves_ends_every_wait,
    a_stray_completion_stops_the_drive,
    the_host_can_abort,
    a_kernel_that_leaves_requests_behind_is_told,
];

on_simulator_and_gpu![
    a_block_that_finds_no_queue_stops_the_drive,
    a_block_waits_for_as_long_as_queues_change_hands,
    a_call_past_a_block_queue_stops_the_drive,
];

fn player(
    device: &Arc<dyn Device>,
    scope: Scope,
    name: &str,
    depth: u32,
    timeout: Duration,
) -> Player {
    let options =
        QueueConfig { queues: Some(1), depth: Some(depth), timeout, ..QueueConfig::default() };
    let mut player = Player::new(device, &rig::open_for(device, name), &options);
    player.at(scope);
    player
}

fn one_read_each(threads: u64) -> Vec<Script> {
    (0..threads).map(|thread| vec![step(SCRIPT_READ, 100 + thread, 1, thread * 512)]).collect()
}

fn assert_serves(player: &mut Player) {
    let mut scripts = vec![vec![step(SCRIPT_READ, 5000, 8, 0)]];
    player.play_alone(&mut scripts).unwrap();
    assert_eq!(scripts[0][0].checksum, checksum(&rig::pattern_bytes(5000 * 512, 4096)));
}

fn bad_requests_are_refused_before_submission(device: &Arc<dyn Device>, scope: Scope) {
    let drive = rig::open("emu:size=4M", &VolumeOptions::default());
    let mut player = Player::new(device, &drive, &QueueConfig::default());
    player.at(scope);
    let cases = [
        (step(SCRIPT_READ, 8191, 2, 0), NVM_BAD_RANGE, "read at block 8191 of emu was refused"),
        (step(SCRIPT_READ, u64::MAX, 2, 0), NVM_BAD_RANGE, "reaches past the drive's 8192"),
        (step(SCRIPT_READ, 0, 0, 0), NVM_BAD_RANGE, "no blocks"),
        (step(SCRIPT_READ, 0, 1, (1 << 20) - 496), NVM_BAD_BOUNDS, "does not fit its buffer"),
        (step(SCRIPT_READ, 0, 1, u64::MAX - 15), NVM_BAD_BOUNDS, "does not fit its buffer"),
        (step(SCRIPT_READ, 0, 1, 8), NVM_BAD_ALIGNMENT, "not a multiple of 16"),
        (step(SCRIPT_WRITE, 0, 1, 0), NVM_READ_ONLY, "opened for reading only"),
        (step(SCRIPT_SUBMIT_NULL, 0, 1, 0), NVM_BAD_COMPLETION, "not in global memory"),
    ];
    for (bad, code, message) in cases {
        let mut scripts = one_read_each(32);
        scripts[7] = vec![bad];
        if bad.action == SCRIPT_SUBMIT_NULL {
            scripts[7].push(wait(SCRIPT_WAIT, 0));
        }
        rig::assert_fails(player.play_alone(&mut scripts), message);
        let codes: Vec<_> =
            scripts.iter().map(|script| (script[0].ended, script[0].code)).collect();
        let expected: Vec<_> =
            (0..32).map(|thread| (1, if thread == 7 { code } else { NVM_OK })).collect();
        assert_eq!(codes, expected);
    }
    let foreign = Player::new(device, &drive, &QueueConfig::default()).queues.buffer(4096).unwrap();
    rig::assert_fails(player.play(&foreign, &mut one_read_each(1), None), "made for other queues");
    assert_serves(&mut player);
}

fn a_failed_command_fails_its_own_request(device: &Arc<dyn Device>, scope: Scope) {
    let mut player = player(device, scope, "emu:error-lba=140", 16, rig::TIMEOUT);
    let mut scripts = one_read_each(64);
    rig::assert_fails(
        player.play_alone(&mut scripts),
        "read at block 140 of emu failed: unrecovered read error",
    );
    for (thread, script) in scripts.iter().enumerate() {
        let expected = if thread == 40 { (NVM_DRIVE_ERROR, 0x4281) } else { (NVM_OK, 0) };
        assert_eq!((script[0].code, script[0].nvme), expected);
    }
    // One bad command among the many of a split request fails the request.
    let mut scripts = vec![vec![step(SCRIPT_WRITE, 0, 1000, 0)]];
    rig::assert_fails(
        player.play_alone(&mut scripts),
        "write at block 136 of emu failed: write fault",
    );
    assert_eq!(scripts[0][0].nvme, 0x4280);
    assert_serves(&mut player);
}

fn a_lost_command_times_out_and_the_queues_serve_again(device: &Arc<dyn Device>, scope: Scope) {
    for how in [SCRIPT_WAIT, SCRIPT_POLL] {
        let mut player = player(device, scope, "emu:drop=2", 16, Duration::from_millis(500));
        let mut scripts = vec![vec![
            step(SCRIPT_SUBMIT_READ, 77, 1, 0),
            wait(how, 0),
            step(SCRIPT_FLUSH, 0, 0, 0),
        ]];
        let start = Instant::now();
        rig::assert_fails(
            player.play_alone(&mut scripts),
            "read at block 77 of emu did not complete within 500ms",
        );
        assert!(start.elapsed() >= Duration::from_millis(500));
        assert_eq!((scripts[0][0].code, scripts[0][2].code), (NVM_TIMEOUT, NVM_TIMEOUT));
        assert_serves(&mut player);
    }
}

fn a_full_queue_that_never_moves_ends_every_wait(device: &Arc<dyn Device>, scope: Scope) {
    let mut player = player(device, scope, "emu:drop=2", 1, Duration::from_millis(500));
    let script = |thread| {
        let submit = step(SCRIPT_SUBMIT_READ, thread, 1, 0);
        vec![submit, submit, wait(SCRIPT_WAIT, 0), wait(SCRIPT_WAIT, 1)]
    };
    // Blocks that waited for the one queue would time out too, in another way.
    let threads = if scope == Scope::Device { 1000 } else { 64 };
    let mut scripts: Vec<_> = (0..threads).map(script).collect();
    rig::assert_fails(player.play_alone(&mut scripts), "is full, and completed nothing for 500ms");
    assert!(
        scripts.iter().all(|script| (script[0].code, script[1].code) == (NVM_STALLED, NVM_STALLED))
    );
    assert_serves(&mut player);
}

fn a_stray_completion_stops_the_drive(device: &Arc<dyn Device>, scope: Scope) {
    let mut player = player(device, scope, "emu:stray=9", 16, rig::TIMEOUT);
    let mut scripts = one_read_each(64);
    rig::assert_fails(
        player.play_alone(&mut scripts),
        "completed command 65535 on queue 1, which was not in flight",
    );
    assert!(scripts.iter().any(|script| script[0].code == NVM_STRAY));
    assert_serves(&mut player);
}

fn the_host_can_abort(device: &Arc<dyn Device>, scope: Scope) {
    let mut player = player(device, scope, "emu:drop=2", 16, Duration::from_secs(3600));
    let (buffer, mut scripts) = (player.queues.buffer(512).unwrap(), one_read_each(1));
    let pressed = Rc::new(Cell::new(false));
    let (is_pressed, mut press) = (pressed.clone(), |_| pressed.set(true));
    let play = || player.play(&buffer, &mut scripts, Some(&mut press));
    rig::assert_fails(nvm_gpu::interruptible(move || is_pressed.get(), play), "interrupted");
    assert_eq!(scripts[0][0].code, NVM_ABORTED);
    assert_serves(&mut player);
}

fn a_kernel_that_leaves_requests_behind_is_told(device: &Arc<dyn Device>, scope: Scope) {
    for name in ["emu:latency=20ms", "emu-gpu:latency=20ms"] {
        let mut player = player(device, scope, name, 16, rig::TIMEOUT);
        let mut scripts = vec![vec![step(SCRIPT_SUBMIT_READ, 0, 1, 0); 3]];
        let message = match scope {
            Scope::Device => "ended with 3 commands in flight",
            Scope::Block(_) => "had commands in flight when a BlockQueue began or ended",
        };
        rig::assert_fails(player.play_alone(&mut scripts), message);
        assert_serves(&mut player);
    }
}

/// Each thread keeps its block's queue for `time`, and then reads.
fn idle_and_read(threads: u64, time: Duration) -> Vec<Script> {
    let mut scripts = one_read_each(threads);
    for script in &mut scripts {
        script.insert(0, step(SCRIPT_IDLE, 0, 0, time.as_nanos() as u64));
    }
    scripts
}

fn a_block_that_finds_no_queue_stops_the_drive(device: &Arc<dyn Device>) {
    let mut player = player(device, Scope::Block(32), "emu", 1, Duration::from_millis(200));
    let mut scripts = idle_and_read(64, Duration::from_secs(2));
    rig::assert_fails(
        player.play_alone(&mut scripts),
        "a block waited for 200ms while other blocks kept all 1 queues of emu",
    );
    assert!(scripts.iter().all(|script| script[1].code == NVM_NO_QUEUE));
    assert_serves(&mut player);
}

fn a_block_waits_for_as_long_as_queues_change_hands(device: &Arc<dyn Device>) {
    let mut player = player(device, Scope::Block(32), "emu", 32, Duration::from_millis(600));
    let mut scripts = idle_and_read(8 * 32, Duration::from_millis(150));
    let outcome = player.play_alone(&mut scripts).unwrap();
    assert!(outcome.commands == 8 * 32 && outcome.elapsed >= Duration::from_millis(8 * 150));
}

fn a_call_past_a_block_queue_stops_the_drive(device: &Arc<dyn Device>) {
    let mut player = player(device, Scope::Block(64), "emu", 16, Duration::from_secs(3600));
    let mut scripts = one_read_each(64);
    scripts[40][0].action = SCRIPT_DRIVE_READ;
    rig::assert_fails(player.play_alone(&mut scripts), "or was used through the Drive in between");
    assert_eq!(scripts[40][0].code, NVM_QUEUE_BUSY);
    assert_serves(player.at(Scope::Device));
}
