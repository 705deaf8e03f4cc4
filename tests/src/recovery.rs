//! Each fault, by each kind of queue and each path: it is reported in time, by its name, and the same
//! handles then serve a verified run.

use std::{
    env,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::internals::{
    cuda::Device,
    queue::{Path, QueueConfig},
    volume::CpuQueue,
};

use crate::{
    rig,
    script::{Player, Stress, step, sys::*},
};

on_simulator_and_gpu![gpu_queues, cpu_queues, a_kernel_that_traps];

const TIMEOUT: Duration = Duration::from_millis(500);

/// Each with what GPU queues say, and what CPU queues say.
const FAULTS: [(&str, &str, &str); 6] = [
    ("error-lba=9", "unrecovered read error", "unrecovered read error"),
    ("drop=5", "did not complete within 500ms", "no completion within 500ms"),
    ("late=5@1h", "did not complete within 500ms", "no completion within 500ms"),
    ("stray=5", "was not in flight", "was not in flight"),
    ("fatal=5", "fatal status", "fatal status"),
    ("vanish=5", "registers read all ones", "registers read all ones"),
];

fn routes(device: &Arc<dyn Device>) -> Vec<(&'static str, Path)> {
    let mut routes =
        vec![("emu", Path::Staged), ("emu-gpu", Path::Staged), ("emu-gpu", Path::Direct)];
    // The CPU can write only the CPU simulator's memory.
    routes.extend(device.info().is_simulator().then_some(("emu", Path::Direct)));
    routes
}

/// `attempt` returns how long the report took. A busy machine may delay it, but not three times.
fn assert_in_time(what: &str, mut attempt: impl FnMut() -> Duration) {
    let mut times = Vec::new();
    while times.last().is_none_or(|&took| took > TIMEOUT + Duration::from_secs(1)) {
        assert!(times.len() < 3, "{what} took {times:?}");
        times.push(attempt());
    }
    println!("{what}: reported after {times:.0?}");
}

fn gpu_queues(device: &Arc<dyn Device>) {
    let stress = Stress {
        seed: 1,
        threads: 40,
        bursts: 2,
        longest_burst: 3,
        most_blocks: 4,
        in_step: false,
        first_block: 1000,
    };
    for ((drive, path), (fault, message, _)) in
        routes(device).into_iter().flat_map(|route| FAULTS.map(|fault| (route, fault)))
    {
        let name = format!("{drive}:size=4M,{fault}");
        assert_in_time(&format!("{name}, {path}"), || {
            let drive = rig::open_for(device, &name);
            let options = QueueConfig {
                path: Some(path),
                threads: 64,
                timeout: TIMEOUT,
                ..QueueConfig::default()
            };
            let mut player = Player::new(device, &drive, &options);
            let mut scripts: Vec<_> =
                (0..64).map(|thread| vec![step(SCRIPT_READ, thread, 1, thread * 512)]).collect();
            let start = Instant::now();
            rig::assert_fails(player.play_alone(&mut scripts), message);
            let took = start.elapsed();
            assert!(scripts.iter().all(|script| script[0].ended == 1));
            if fault.starts_with("vanish") {
                rig::assert_fails(player.play_alone(&mut scripts), message);
            } else {
                stress.play(&mut player, &mut rig::pattern_bytes(1000 * 512, stress.bytes(&drive)));
            }
            took
        });
    }
}

fn cpu_queues(device: &Arc<dyn Device>) {
    for (drive, (fault, _, message)) in
        ["emu", "emu-gpu"].into_iter().flat_map(|drive| FAULTS.map(|fault| (drive, fault)))
    {
        let name = format!("{drive}:size=4M,mdts=8K,{fault}");
        assert_in_time(&name, || {
            let drive = rig::open_for(device, &name);
            let (buffer, mut found) = (rig::region(&drive, 65536), vec![0; 65536]);
            let mut queue = CpuQueue::new(&drive, 4, TIMEOUT).unwrap();
            let start = Instant::now();
            rig::assert_fails(queue.read(0, 128, &buffer.mappings, 0), message);
            let took = start.elapsed();
            let again = queue.read(1000, 128, &buffer.mappings, 0);
            if fault.starts_with("vanish") {
                rig::assert_fails(again, message);
            } else {
                again.unwrap();
                buffer.memory.read(0, &mut found);
                assert!(found == rig::pattern_bytes(1000 * 512, 65536), "{name}");
            }
            took
        });
    }
}

/// A read is still on its way when the kernel dies, and must never land.
fn a_kernel_that_traps(device: &Arc<dyn Device>) {
    let is_simulator = device.info().is_simulator();
    // CUDA is of no more use to a process after a trap.
    if !is_simulator && env::var_os("NVM_TEST_CHILD").is_none() {
        let name = "recovery::gpu::a_kernel_that_traps";
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args(["--ignored", "--exact", name]).env("NVM_TEST_CHILD", "1").output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        return assert!(text.contains(" 1 passed"), "{text}");
    }
    let drive = rig::open_for(device, "emu:late=2@1s");
    let mut player = Player::new(device, &drive, &QueueConfig::default());
    let buffer = player.queues.buffer(512).unwrap();
    let mut scripts = vec![vec![step(SCRIPT_SUBMIT_READ, 7, 1, 0), step(SCRIPT_TRAP, 0, 0, 0)]];
    let message = if is_simulator { "trapped" } else { "CUDA error" };
    rig::assert_fails(player.play(&buffer, &mut scripts, None), message);
    // On a GPU this frees the bounce pool, so a late write would fault.
    drop(player);
    thread::sleep(Duration::from_millis(1200));
    if is_simulator {
        assert_eq!(buffer.with_memory(|memory| memory.to_vec::<u8>(0, 512)).unwrap(), [0; 512]);
    }
    assert_eq!(rig::read(&drive, 7, 1).unwrap(), rig::pattern_bytes(7 * 512, 512));
}
