//! Kernels and CPU queues on stripes. `interleavings` and `races` have their own tests of them.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::{
    ErrorKind,
    internals::{
        cuda::Device,
        queue::{Ordering, Path, QueueConfig, sys::NVM_BAD_RANGE},
        volume::{HostIo, Volume},
    },
};
use nvm_gpu_sim::Simulator;

use crate::{
    rig,
    script::{Player, Stress, step, sys::*},
};

on_simulator_and_gpu![
    random_scripts_on_each_path,
    kernels_put_each_unit_where_the_manual_says,
    a_fault_names_its_member_and_the_stripe_recovers,
];

mod rate {
    mod gpu {
        #[test]
        #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
        fn eight_capped_drives_are_seven_and_a_half_times_one() {
            let device = nvm_gpu_sim::open_gpu(0).unwrap();
            let duration = std::time::Duration::from_millis(200);
            let bench = nvm_gpu_bench::load::Bench { device, duration };
            let row = nvm_gpu_bench::queues::stripe(&bench).unwrap();
            println!("{}: {row:?}", bench.device.info().name);
            assert!(row.ours.value() >= 7.5 * row.baselines[0].value.value(), "{row:?}");
        }
    }
}

const UNIT: u64 = 8 << 10;

fn stress(device: &Arc<dyn Device>, seed: u64, most_blocks: u32, first_block: u64) -> Stress {
    let threads = if device.info().is_simulator() { 70 } else { 300 };
    Stress {
        seed,
        threads,
        bursts: 2,
        longest_burst: 3,
        most_blocks,
        in_step: seed.is_multiple_of(2),
        first_block,
    }
}

fn options(path: Path, depth: u32) -> QueueConfig {
    let (path, queues, depth, timeout) = (Some(path), Some(2), Some(depth), rig::TIMEOUT);
    QueueConfig { path, queues, depth, timeout, request_bytes: 16 << 10, ..QueueConfig::default() }
}

/// The members differ in all that they may, and the units' numbers pass 32 bits.
fn random_scripts_on_each_path(device: &Arc<dyn Device>) {
    let ordered = QueueConfig { ordering: Some(Ordering::Read), ..options(Path::Direct, 40) };
    let relayed = QueueConfig { relay: true, ..options(Path::Staged, 9) };
    let cases = [
        ("emu", "", UNIT, options(Path::Staged, 100)),
        ("emu", "", 32 << 10, relayed),
        ("emu-gpu", "", 32 << 10, options(Path::Direct, 50)),
        ("emu-gpu", ",lazy-data=1", 4096, ordered),
    ];
    for (seed, (kind, more, unit, options)) in (0..).zip(cases) {
        let keys = ["reorder=1", "dstrd=0,mqes=64", "mdts=16K,dstrd=6"];
        let names = keys.map(|keys| format!("{kind}:size=64T,{keys}{more}"));
        let drive = rig::stripe_for(device, &names, unit);
        stress(device, seed, 70, (1 << 38) - 100).check(device, &drive, &options);
    }
}

/// The stripe's bytes, by the words of `docs/stripes.md`.
fn interleave(members: &[Vec<u8>]) -> Vec<u8> {
    let units = (0..members[0].len() / UNIT as usize).flat_map(|row| {
        members.iter().map(move |member| &member[row * UNIT as usize..][..UNIT as usize])
    });
    units.collect::<Vec<_>>().concat()
}

fn kernels_put_each_unit_where_the_manual_says(device: &Arc<dyn Device>) {
    let before = [1, 2, 3].map(|seed| rig::random_bytes(seed, 8 << 20));
    let files = before.each_ref().map(|bytes| rig::file_with(bytes));
    let (drive, mut model) = (rig::stripe_for(device, &files, UNIT), interleave(&before));
    let mut player = Player::new(device, &drive, &options(Path::Staged, 30));
    let outcome = stress(device, 1, 40, 0).play(&mut player, &mut model);
    assert!(interleave(&files.each_ref().map(|file| fs::read(file).unwrap())) == model);
    assert!(outcome.member_commands[..3].iter().all(|&count| count > outcome.commands / 4));

    let mut scripts = [vec![step(SCRIPT_READ, (24 << 11) - 1, 2, 0)]];
    rig::assert_fails(player.play_alone(&mut scripts), "reaches past the drive's 49152");
    assert_eq!(scripts[0][0].code, NVM_BAD_RANGE);
}

/// Each is the third command of the last member, or its block 40.
const FAULTS: [(&str, &str); 5] = [
    ("error-lba=40", "read error"),
    ("drop=3", "within 300ms"),
    ("stray=3", "not in flight"),
    ("fatal=3", "fatal"),
    ("vanish=3", "gone"),
];
const SHORT: Duration = Duration::from_millis(300);

fn faulty(device: &Arc<dyn Device>, kind: &str, fault: &str) -> Volume {
    rig::stripe_for(device, &[kind, kind, &format!("{kind}:{fault}")], UNIT)
}

fn a_fault_names_its_member_and_the_stripe_recovers(device: &Arc<dyn Device>) {
    for (kind, path) in [("emu", Path::Staged), ("emu-gpu", Path::Direct)] {
        for (fault, words) in FAULTS {
            let drive = faulty(device, kind, fault);
            let options = QueueConfig { timeout: SHORT, ..options(path, 20) };
            let (mut player, start) = (Player::new(device, &drive, &options), Instant::now());
            let script = |thread: u64| vec![step(SCRIPT_READ, thread * 40, 40, thread * 40 * 512)];
            let result = player.play_alone(&mut (0..40).map(script).collect::<Vec<_>>());
            rig::assert_fails(result.clone(), words);
            rig::assert_fails(result, &format!("{kind}#2"));
            assert!(start.elapsed() < rig::TIMEOUT, "{fault}");
            if !fault.starts_with("vanish") {
                let mut scripts = [vec![step(SCRIPT_READ, 4096, 48, 0)]];
                player.play_alone(&mut scripts).unwrap();
                let expected = rig::pattern_bytes(4096 * 512, 48 * 512);
                assert_eq!(scripts[0][0].checksum, crate::script::checksum(&expected), "{fault}");
            }
        }
    }
}

#[test]
fn the_cpu_names_a_faulty_member_too() {
    for (fault, words) in FAULTS {
        let drive = faulty(&Simulator::open(), "emu", fault);
        let (mut stream, mut data) = (HostIo::new(&drive, SHORT).unwrap(), vec![0; 1 << 20]);
        let result = stream.read(0, &mut data);
        rig::assert_fails(result.clone(), words);
        rig::assert_fails(result, "emu#2");
        if !fault.starts_with("vanish") {
            stream.read(1 << 20, &mut data).unwrap();
            assert!(data == rig::pattern_bytes(1 << 20, 1 << 20), "{fault}");
        }
    }
}

#[test]
fn the_cpu_puts_any_bytes_where_the_manual_says() {
    // What is beyond the smallest member's last whole unit is no part of the stripe.
    let before =
        [(1, 1 << 20), (2, (1 << 20) + 5000)].map(|(seed, size)| rig::random_bytes(seed, size));
    let files = before.each_ref().map(|bytes| rig::file_with(bytes));
    let (drive, mut model) =
        (rig::stripe_for(&Simulator::open(), &files, UNIT), interleave(&before));
    assert_eq!(drive.bytes(), 2 << 20);
    // A piece has more commands than the queues have room for.
    let mut stream = HostIo::new(&drive, rig::TIMEOUT).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..80 {
        let length = random.usize(..=if round % 8 < 2 { model.len() } else { 40_000 });
        let offset = random.usize(..=model.len() - length);
        let (part, mut found) = (&mut model[offset..][..length], vec![0; length]);
        if round % 2 == 0 {
            random.fill(part);
            stream.write(offset as u64, part).unwrap();
        } else {
            stream.read(offset as u64, &mut found).unwrap();
            assert!(found == part, "{length} bytes at {offset}");
        }
    }
    assert_eq!(stream.read(2 << 20, &mut [0]).unwrap_err().kind(), ErrorKind::Invalid);
    let after = files.each_ref().map(|file| fs::read(file).unwrap());
    assert!(interleave(&after) == model && after[1][1 << 20..] == before[1][1 << 20..]);
}

/// The first release stored it, with the test pattern. Its files must never change.
#[test]
fn a_stored_stripe_of_manifest_version_1_opens_whole() {
    let manifest = concat!("stripe:", env!("CARGO_MANIFEST_DIR"), "/stored/stripe/manifest.json");
    let drive = nvm_gpu::Drive::open(manifest).unwrap();
    let mut bytes = vec![0; drive.size() as usize];
    drive.read_at(&mut bytes, 0).unwrap();
    assert!(bytes.into_iter().eq((1..24576u64).step_by(8).flat_map(u64::to_le_bytes)));
}
