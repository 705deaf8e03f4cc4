//! What physical drives do, and QEMU's controller does not.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use nvm_gpu::{
    Result,
    internals::{
        queue::{GpuQueues, Path, QueueConfig},
        spec::{Status, admin, io, registers::CAP},
        system::PciId,
        volume::{Volume, VolumeOptions},
    },
};
use nvm_gpu_sim::Simulator;

use crate::{
    interposer::{Action, Interposer, Oddities, Seen},
    rig::{self, assert_fails},
    script::{Player, Stress, step, sys::*},
};

const DO_NOT_RETRY: u16 = 0x4000;

fn open(drive: &Arc<Interposer>) -> Volume {
    drive.open(&rig::writable()).unwrap()
}

fn with_id(id: PciId, oddities: Oddities) -> Result<Volume> {
    Interposer::new("dstrd=2,queues=64", Oddities { id, ..oddities })
        .open(&VolumeOptions::default())
}

fn halt(drive: &Volume) {
    drive.members()[0].namespace.controller().halt().unwrap();
}

fn kernel_reads(player: &mut Player) -> Result<()> {
    player.play_alone(&mut [vec![step(SCRIPT_READ, 8, 8, 0)]]).map(drop)
}

fn player(drive: &Volume) -> Player {
    Player::new(
        &Simulator::with_threads(1),
        drive,
        &QueueConfig { threads: 32, ..Default::default() },
    )
}

fn is_feature(seen: &Seen, feature: u32) -> bool {
    seen.is_admin(admin::SET_FEATURES) && seen.command.cdw10 == feature
}

#[test]
fn bring_up_follows_the_table_of_quirks() {
    assert_fails(with_id(PciId(0x106b, 0x2005), Oddities::default()), "128 bytes");
    let read = |at, value| if at == CAP { value & !0xffff } else { value };
    let pm1725 = with_id(PciId(0x144d, 0xa822), Oddities { read, ..Default::default() }).unwrap();
    assert_eq!(pm1725.members()[0].namespace.controller().capabilities().max_entries, 64);
    let start = Instant::now();
    halt(&pm1725);
    assert!(start.elapsed() >= Duration::from_millis(2500));
    let striped = with_id(PciId(0x8086, 0x0a55), Oddities::default()).unwrap();
    assert_eq!(striped.boundary(), Some(striped.max_transfer()));
}

#[test]
fn queues_whose_doorbells_lie_outside_the_bar_are_not_used() {
    let open =
        |register_bytes| with_id(PciId(1, 1), Oddities { register_bytes, ..Default::default() });
    assert_eq!(open(0x1000 + 4 * 32).unwrap().members()[0].namespace.controller().queue_pairs(), 3);
    assert!(open(0x1000 + 32).is_err());
}

#[test]
fn a_drive_that_is_not_ready_is_waited_for_after_every_reset() {
    let (mut identifies, mut reads) = (0, 0);
    let drive = Interposer::deciding(move |seen| {
        let refuse = |left: &mut u32, status: Status| {
            *left -= 1;
            Action::Fail(status.code())
        };
        match () {
            () if is_feature(seen, admin::FEATURE_QUEUES) => (identifies, reads) = (2, 5),
            () if seen.is_admin(admin::IDENTIFY) && identifies > 0 => {
                return refuse(&mut identifies, Status::MEDIA_NOT_READY);
            }
            () if seen.is_io(io::READ) && reads > 0 => {
                return refuse(&mut reads, Status::NAMESPACE_NOT_READY);
            }
            () => {}
        }
        Action::Pass
    });
    let volume = open(&drive);
    let mut player = player(&volume);
    kernel_reads(&mut player).unwrap();
    halt(&volume);
    kernel_reads(&mut player).unwrap();
    halt(&volume);
    assert_eq!(rig::read(&volume, 1, 1).unwrap(), rig::pattern_bytes(512, 512));
    assert_eq!(drive.starts.load(Relaxed), 3);
}

#[test]
fn do_not_retry_is_obeyed() {
    let drive = Interposer::deciding(|seen| match seen.is_io(io::READ) {
        true => Action::Fail(Status::NAMESPACE_NOT_READY.code() | DO_NOT_RETRY),
        false => Action::Pass,
    });
    assert_fails(rig::read(&open(&drive), 0, 1), "namespace not ready (NVMe status 0x82)");
    assert_eq!(drive.seen(|seen| seen.is_io(io::READ)).len(), 2);
}

#[test]
fn a_drive_that_refuses_the_number_of_queues_is_asked_what_it_has() {
    let drive = Interposer::deciding(|seen| match () {
        () if is_feature(seen, admin::FEATURE_QUEUES) => {
            Action::Fail(Status::INVALID_FIELD.field())
        }
        () if seen.is_admin(admin::GET_FEATURES) => Action::Answer(6 << 16 | 4),
        () => Action::Pass,
    });
    let volume = open(&drive);
    assert_eq!(volume.members()[0].namespace.controller().queue_pairs(), 5);
    assert_eq!(rig::read(&volume, 1, 1).unwrap(), rig::pattern_bytes(512, 512));
    let asked = drive.seen(|seen| is_feature(seen, admin::FEATURE_QUEUES));
    assert_eq!(asked[0].cdw11, 1023 << 16 | 1023);
}

#[test]
fn a_drive_without_dram_gets_host_memory_after_every_reset() {
    const HMPRE: usize = 272;
    let drive = Interposer::deciding(|seen| match () {
        () if seen.is_admin(admin::IDENTIFY) && seen.command.cdw10 == admin::CNS_CONTROLLER => {
            Action::Edit(|page| page[HMPRE] = 200)
        }
        () if is_feature(seen, admin::FEATURE_HOST_MEMORY) => Action::Answer(0),
        () => Action::Pass,
    });
    let volume = open(&drive);
    halt(&volume);
    rig::read(&volume, 0, 1).unwrap();
    let lent = drive.seen(|seen| is_feature(seen, admin::FEATURE_HOST_MEMORY));
    assert_eq!(Vec::from_iter(lent.iter().map(|it| (it.cdw11, it.cdw12))), [(1, 200); 2]);
}

#[test]
fn no_command_crosses_the_io_boundary() {
    const NOIOB: usize = 46;
    let drive = Interposer::deciding(|seen| {
        match seen.is_admin(admin::IDENTIFY) && seen.command.cdw10 == admin::CNS_NAMESPACE {
            true => Action::Edit(|page| page[NOIOB] = 16),
            false => Action::Pass,
        }
    });
    let (volume, mut model) = (open(&drive), rig::pattern_bytes(0, 16 << 20));
    rig::exercise_cpu_queue(&volume, &mut model[..1 << 20], 1, 8);
    for path in [Path::Direct, Path::Staged] {
        let config =
            QueueConfig { path: Some(path), request_bytes: 64 << 10, ..Default::default() };
        let mut player = Player::new(&Simulator::with_threads(1), &volume, &config);
        let (threads, bursts, longest_burst, most_blocks) = (40, 2, 2, 50);
        Stress {
            seed: 1,
            threads,
            bursts,
            longest_burst,
            most_blocks,
            in_step: true,
            first_block: 0,
        }
        .play(&mut player, &mut model);
    }
    let transfers = drive.seen(|seen| seen.is_io(io::READ) || seen.is_io(io::WRITE));
    assert!(transfers.iter().all(|it| it.lba() % 16 + u64::from(it.blocks()) <= 16));
    assert!(transfers.iter().any(|it| it.blocks() == 16));
}

#[test]
fn a_route_that_the_drive_refuses_is_tried_once_and_resets_nothing() {
    let refusals: [fn(&Seen) -> bool; 2] =
        [|seen| seen.is_admin(admin::CREATE_CQ), |seen| seen.is_io(io::READ)];
    for refuses in refusals {
        let drive = Interposer::deciding(move |seen| match refuses(seen) && seen.is_peer {
            true => Action::Fail(Status::INTERNAL_ERROR.field()),
            false => Action::Pass,
        });
        let volume = open(&drive);
        let _bystander = rig::queue(&volume);
        for _ in 0..3 {
            let mut player = player(&volume);
            kernel_reads(&mut player).unwrap();
            let (path, reason) = player.queues.inspect(|it| (it.path(), it.reason().to_owned()));
            assert!(path == Path::Staged && reason.contains("NVMe status"), "{reason}");
        }
        assert_eq!(drive.seen(|seen| refuses(seen) && seen.is_peer).len(), 1);
        assert_eq!(drive.starts.load(Relaxed), 1);
    }
}

#[test]
fn the_commands_in_flight_are_limited_unless_a_depth_is_named() {
    let (volume, device) = (open(&Interposer::new("", Oddities::default())), Simulator::open());
    let capacity = |config: QueueConfig| {
        let config = QueueConfig { requests_per_thread: 16, ..config };
        let drive = GpuQueues::open(&device, &volume, &config).unwrap().descriptor();
        drive.queues * drive.cids
    };
    assert_eq!(capacity(QueueConfig::default()), 512);
    assert_eq!(capacity(QueueConfig { in_flight: Some(5), ..Default::default() }), 5);
    assert_eq!(
        capacity(QueueConfig { queues: Some(2), depth: Some(900), ..Default::default() }),
        1800
    );
}
