//! The device header on real threads, against each controller that serves it.

use std::{fs, sync::Arc};

use nvm_gpu::internals::{
    cuda::{Device, DeviceMemory},
    dma::Length,
    queue::{DoorbellKind, GpuQueues, Ordering, Path, Placement, QueueConfig},
};

use crate::{
    rig,
    script::{Player, Stress},
};

on_simulator_and_gpu![
    random_scripts_on_emu,
    random_scripts_on_emu_gpu,
    random_scripts_on_a_file,
    large_requests,
    relayed_doorbells,
    the_path_is_chosen_and_never_degraded,
    memory_is_aligned_and_its_padding_is_out_of_reach,
];

fn stress(device: &Arc<dyn Device>, seed: u64) -> Stress {
    let threads = if device.info().is_simulator() { 150 } else { 700 };
    Stress {
        seed,
        threads,
        bursts: 3,
        longest_burst: 4,
        most_blocks: 10,
        in_step: seed.is_multiple_of(2),
        first_block: (1 << 32) - 99,
    }
}

fn options(path: Path, queues: u32, depth: u32) -> QueueConfig {
    let (path, queues, depth) = (Some(path), Some(queues), Some(depth));
    QueueConfig {
        path,
        queues,
        depth,
        timeout: rig::TIMEOUT,
        request_bytes: 8192,
        ..QueueConfig::default()
    }
}

const SHAPES: [(&str, u32, u32); 4] = [
    ("reorder=0", 3, 255),
    ("reorder=1,dstrd=0", 1, 40),
    ("mqes=4,mdts=8K", 4, 64),
    ("mqes=2,dstrd=7", 8, 1),
];

fn random_scripts_on_emu(device: &Arc<dyn Device>) {
    for (seed, (keys, queues, depth)) in (0..).zip(SHAPES) {
        let drive = rig::open_for(device, &format!("emu:size=4T,{keys}"));
        stress(device, seed).check(device, &drive, &options(Path::Staged, queues, depth));
    }
}

fn random_scripts_on_emu_gpu(device: &Arc<dyn Device>) {
    let routes = [
        (Path::Direct, None, None),
        (Path::Direct, Some(Placement::Host), None),
        (Path::Direct, None, Some(Ordering::Read)),
        (Path::Staged, None, None),
    ];
    for (turn, (path, sq, ordering)) in (0..).zip(routes) {
        for (seed, (keys, queues, depth)) in (turn..).zip(SHAPES) {
            let drive = rig::open_for(device, &format!("emu-gpu:size=4T,{keys}"));
            let stress = Stress { threads: stress(device, 0).threads / 2, ..stress(device, seed) };
            stress.check(
                device,
                &drive,
                &QueueConfig { sq, ordering, ..options(path, queues, depth) },
            );
        }
    }
}

fn random_scripts_on_a_file(device: &Arc<dyn Device>) {
    let stress = Stress { first_block: 0, ..stress(device, 1) };
    let mut model = rig::random_bytes(1, 16 << 20);
    let file = rig::file_with(&model);
    let drive = rig::open_for(device, file.path().to_str().unwrap());
    stress.play_at_both_scopes(
        &mut Player::new(device, &drive, &options(Path::Staged, 2, 50)),
        &mut model,
    );
    assert!(fs::read(&file).unwrap() == model);
}

fn large_requests(device: &Arc<dyn Device>) {
    let stress = Stress { threads: 3, longest_burst: 2, most_blocks: 9000, ..stress(device, 2) };
    for (name, path) in [("emu", Path::Staged), ("emu-gpu", Path::Direct)] {
        let drive = rig::open_for(device, &format!("{name}:size=4T,mdts=0"));
        stress.check(
            device,
            &drive,
            &QueueConfig { request_bytes: 4 << 20, ..options(path, 1, 4) },
        );
    }
}

fn relayed_doorbells(device: &Arc<dyn Device>) {
    let drive = rig::open_for(device, "emu:size=4T,mqes=8");
    let options = QueueConfig { relay: true, ..options(Path::Staged, 3, 7) };
    assert_eq!(
        Player::new(device, &drive, &options).queues.inspect(GpuQueues::doorbell),
        DoorbellKind::Relayed
    );
    stress(device, 3).check(device, &drive, &options);
}

fn the_path_is_chosen_and_never_degraded(device: &Arc<dyn Device>) {
    let open = |name, path| {
        let options = QueueConfig { path, ..QueueConfig::default() };
        GpuQueues::open(device, &rig::open_for(device, name), &options)
    };
    assert_eq!(open("emu-gpu", None).unwrap().path(), Path::Direct);
    assert_eq!(open("emu-gpu", Some(Path::Staged)).unwrap().path(), Path::Staged);
    rig::assert_fails(open("emu:lose=1,drop=2,fatal=2", Some(Path::Staged)), "the first read");
    if !device.info().is_simulator() {
        let queues = open("emu", None).unwrap();
        assert_eq!(queues.path(), Path::Staged);
        assert!(queues.reason().contains("cannot write GPU memory"));
        rig::assert_fails(open("emu", Some(Path::Direct)), "cannot use the direct path");
    }
}

fn memory_is_aligned_and_its_padding_is_out_of_reach(device: &Arc<dyn Device>) {
    for length in [1, 4096, 65535, 65536, 65537] {
        let memory = DeviceMemory::new(device, Length(length)).unwrap();
        assert_eq!(memory.address() % 65536, 0);
        assert!(memory.to_vec::<u8>(0, length as usize).unwrap().iter().all(|&byte| byte == 0));
        rig::assert_fails(memory.to_vec::<u8>(1, length as usize), "do not fit");
        rig::assert_fails(memory.upload(u64::MAX, &0u8), "do not fit");
    }
    rig::assert_fails(DeviceMemory::new(device, Length(1 << 50)), "cannot allocate");
}
