//! Bring-up of controllers that are in an odd state, or that say odd things.

use std::sync::Arc;

use nvm_gpu::{
    Result,
    internals::{
        queue::{GpuQueues, Path, QueueConfig},
        soft::{EmuConfig, Workers},
        spec::registers::{CAP, CC, CSTS, GONE, cc, csts},
        transport::{DriveKind, SoftTransport, Transport},
        volume::{CpuQueue, Volume, VolumeOptions},
    },
};
use nvm_gpu_sim::Simulator;

use crate::{
    interposer::{Interposer, Oddities},
    rig::{self, assert_fails},
};

fn emu() -> Arc<dyn Transport> {
    let config = EmuConfig::parse("").unwrap();
    SoftTransport::new(
        DriveKind::Emu,
        config.shape.clone(),
        Box::new(Workers::emulate(config, 1).unwrap()),
    )
}

fn open(transport: &Arc<dyn Transport>) -> Result<Volume> {
    rig::on_transport("odd", transport.clone(), &VolumeOptions::default())
}

fn open_odd(read: fn(u64, u32) -> u32) -> Result<Volume> {
    Interposer::new("", Oddities { read, is_scattered: true, ..Oddities::default() })
        .open(&VolumeOptions::default())
}

fn assert_reads(drive: &Volume) {
    assert_eq!(rig::read(drive, 1, 1).unwrap(), rig::pattern_bytes(512, 512));
}

#[test]
fn it_starts_from_any_state_and_ends_disabled() {
    let leave: [fn(&Arc<dyn Transport>); 4] = [
        |_| {},
        // Enabled with no admin queue, which is fatal.
        |transport| rig::write_register(&**transport, CC, cc::STANDARD_ENTRIES | cc::EN),
        // Running, with a queue, by a process that died.
        |transport| std::mem::forget(rig::queue(&open(transport).unwrap())),
        // Shut down, but not reset.
        |transport| {
            std::mem::forget(open(transport).unwrap());
            rig::write_register(&**transport, CC, transport.read32(CC) | cc::SHN_NORMAL);
        },
    ];
    for leave in leave {
        let transport = emu();
        leave(&transport);
        assert_reads(&open(&transport).unwrap());
        assert_eq!((transport.read32(CC) & cc::EN, transport.read32(CSTS)), (0, 0));
    }
}

#[test]
fn controllers_that_cannot_work_are_refused_by_name() {
    assert_fails(open_odd(|_, _| GONE), "cannot start odd: the controller is gone");
    assert_fails(
        open_odd(|at, value| if at == CAP + 4 { value | 2 << 16 } else { value }),
        "smallest page is 16 KiB",
    );
    assert_fails(
        open_odd(|at, value| if at == CAP + 4 { value ^ 0x81 << 5 } else { value }),
        "lacks the NVM command set",
    );
    assert_fails(
        open_odd(|at, value| if at == CSTS { value | csts::CFS } else { value }),
        "fatal status",
    );
}

#[test]
fn waits_for_the_ready_bit_end_at_cap_to() {
    fn impatient(offset: u64, value: u32) -> u32 {
        if offset == CAP { value & 0xff_ffff | 1 << 24 } else { value }
    }
    assert_fails(
        open_odd(|at, value| if at == CSTS { 0 } else { impatient(at, value) }),
        "did not start within 500ms",
    );
    assert_fails(
        open_odd(|at, value| if at == CSTS { csts::RDY } else { impatient(at, value) }),
        "did not reset within 500ms",
    );
}

#[test]
fn rings_shrink_to_what_is_contiguous_and_say_so() {
    let drive = open_odd(|_, value| value).unwrap();
    assert_eq!(CpuQueue::new(&drive, 1000, rig::TIMEOUT).unwrap().depth(), 63);
    for (path, depth) in [(Path::Staged, 63), (Path::Direct, 1023)] {
        let options = QueueConfig {
            path: Some(path),
            queues: Some(2),
            depth: Some(5000),
            ..QueueConfig::default()
        };
        let queues = GpuQueues::open(&Simulator::open(), &drive, &options).unwrap();
        let expected = format!(
            "the depth is {depth}, not 5000: only rings of {} entries are contiguous on the bus",
            depth + 1
        );
        assert_eq!(queues.warnings(), [expected]);
    }
    assert_reads(&drive);
}

#[test]
fn a_missing_namespace_lists_the_others() {
    for namespace in [0, 2, u32::MAX] {
        let options = VolumeOptions { namespace, ..VolumeOptions::default() };
        assert_fails(rig::on_transport("emu", emu(), &options), "the active namespaces are: 1");
    }
}
