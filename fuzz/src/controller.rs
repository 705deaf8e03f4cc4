//! Registers, doorbells and commands in any order. The software controller never panics, hangs or
//! writes outside its windows, and a reset always brings it back.

use arbitrary::Arbitrary;
use nvm_gpu::internals::{
    soft::EmuConfig,
    spec::{
        Command, PAGE, Prps,
        registers::{ACQ, ASQ, CSTS, csts},
    },
};
use zerocopy::IntoBytes;

use crate::machine::{Address, Machine, WINDOWS};

const DRIVES: [&str; 8] = [
    "",
    "block=4K,mdts=0,dstrd=0",
    "block=64K,mqes=64,queues=1",
    "latency=80us,tail=5ms@0.3,reorder=1,iops=1000",
    "error-lba=3,corrupt-lba=9,lazy-data=1",
    "drop=2,late=3@1ms,stray=4,lose=5",
    "fatal=3",
    "vanish=3",
];

#[derive(Arbitrary, Debug)]
enum Step {
    Start {
        admin_entries: u8,
        entries: u8,
    },
    Register {
        offset: u8,
        value: u32,
    },
    AnyRegister {
        offset: u64,
        value: u32,
    },
    AdminRing {
        completions: bool,
        address: Address,
    },
    Doorbell {
        number: u8,
        value: u8,
    },
    Submit {
        io: bool,
        opcode: u8,
        flags: u8,
        id: u16,
        nsid: u32,
        prps: [Address; 2],
        dwords: [u32; 3],
    },
    CreatePair {
        id: u8,
        entries: [u8; 2],
        rings: [Address; 2],
    },
    Reap {
        io: bool,
    },
    Store {
        at: Address,
        entry: Address,
    },
    Wait {
        microseconds: u16,
    },
    Unmap {
        window: u8,
    },
    Stop,
}

/// A drive, and what the host does to it.
#[derive(Arbitrary, Debug)]
pub struct Input {
    drive: u8,
    writable: bool,
    steps: Vec<Step>,
}

fn play(machine: &mut Machine, step: Step, now: &mut u64) {
    let bus = |address| machine.bus(address, WINDOWS);
    match step {
        Step::Start { admin_entries, entries } => {
            machine.start(2 + u32::from(admin_entries) % 63, 2 + u32::from(entries) % 63);
        }
        Step::Register { offset, value } => {
            machine.controller.write(offset.into(), value);
            machine.controller.read(offset.into());
        }
        Step::AnyRegister { offset, value } => {
            machine.controller.write(offset, value);
            machine.controller.read(offset);
        }
        Step::AdminRing { completions, address } => {
            machine.set_address(if completions { ACQ } else { ASQ }, bus(address));
        }
        Step::Doorbell { number, value } => machine.ring(number.into(), value.into()),
        Step::Submit { io, opcode, flags, id, nsid, prps, dwords: [a, b, c] } => {
            let prps = Prps { first: bus(prps[0]), second: bus(prps[1]) };
            let command = Command { opcode, flags, cid: id, nsid, prps, ..Command::default() };
            machine.submit(io.into(), Command { cdw10: a, cdw11: b, cdw12: c, ..command });
        }
        Step::CreatePair { id, entries, rings } => {
            let ([sq, cq], entries) = (rings.map(bus), entries.map(|count| u32::from(count) + 1));
            machine.submit(0, Command::create_cq(id.into(), entries[1], cq));
            machine.submit(0, Command::create_sq(id.into(), entries[0], sq));
        }
        Step::Reap { io } => drop(machine.reap(io.into())),
        Step::Store { at, entry } => {
            if let Some(at) = machine.locate(bus(at)).filter(|at| at % PAGE <= PAGE - 8) {
                machine.memory.write(at, bus(entry).as_bytes());
            }
        }
        Step::Wait { microseconds } => {
            *now += 1000 * u64::from(microseconds);
            machine.stepper.step(*now);
        }
        Step::Unmap { window } => machine.mappings[usize::from(window) % WINDOWS as usize] = None,
        Step::Stop => assert!(machine.controller.stop()),
    }
}

/// Plays the steps on a controller that has been started.
pub fn check(input: Input) {
    let keys = DRIVES[usize::from(input.drive) % DRIVES.len()];
    let mut config = EmuConfig::parse(&format!("size=4M,{keys}")).unwrap();
    config.shape.writable = input.writable;
    let (mut machine, mut now) = (Machine::new(config), 0);
    machine.start(8, 8);
    input.steps.into_iter().for_each(|step| play(&mut machine, step, &mut now));
    machine.stepper.step(now);
    machine.start(2, 2);
    assert!(machine.controller.read(CSTS) == csts::RDY || !machine.is_whole());
    machine.assert_contained();
}
