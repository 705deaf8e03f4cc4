//! Reads and writes with any PRPs and lists, against a second reading of the specification: the
//! software controller accepts the same commands, and moves the same bytes and no others.

use std::ops::Range;

use arbitrary::Arbitrary;
use nvm_gpu::internals::{
    pattern,
    soft::EmuConfig,
    spec::{Command, PAGE, Prps, io},
};
use zerocopy::IntoBytes;

use crate::machine::{Address, Machine, PAGES, WINDOWS, place};

const BLOCKS: u64 = 256;
/// Data and lists stay clear of the rings, in the last window.
const DATA_WINDOWS: u64 = WINDOWS - 1;

#[derive(Arbitrary, Debug)]
enum Step {
    List { at: Address, entries: Vec<Address> },
    Transfer { write: bool, block: u8, blocks: u8, prps: [Address; 2] },
}

/// What the host does.
#[derive(Arbitrary, Debug)]
pub struct Input(Vec<Step>);

/// The parts of `memory` that the PRPs name, unless they break a rule.
fn parts(machine: &Machine, memory: &[u8], prps: Prps, length: u64) -> Option<Vec<Range<usize>>> {
    let locate = |bus: u64, unit: u64| machine.locate(bus).filter(|_| bus.is_multiple_of(unit));
    let entry = |bus| {
        let bytes = memory.get(locate(bus, 8)? as usize..)?.first_chunk()?;
        Some(u64::from_le_bytes(*bytes))
    };
    let count = (prps.first % PAGE + length).div_ceil(PAGE) as usize;
    let mut starts = vec![locate(prps.first, 4)?];
    if count == 2 {
        starts.push(locate(prps.second, PAGE)?);
    }
    let mut list = prps.second;
    while starts.len() < count {
        let (value, ends_page) = (entry(list)?, (list + 8).is_multiple_of(PAGE));
        let start = locate(value, PAGE)?;
        if ends_page && count - starts.len() > 1 {
            list = value;
        } else {
            starts.push(start);
            list += 8;
        }
    }
    let mut left = length;
    let part = |start: u64| {
        let bytes = left.min(PAGE - start % PAGE);
        left -= bytes;
        start as usize..(start + bytes) as usize
    };
    Some(starts.into_iter().map(part).collect())
}

/// Plays the steps on the controller and on a model of its memory and blocks.
pub fn check(Input(steps): Input) {
    let mut config = EmuConfig::parse(&format!("size={}", BLOCKS * 512)).unwrap();
    config.shape.writable = true;
    let mut machine = Machine::new(config);
    machine.start(2, 4);
    // No command can name the rings from now on, though the queues keep them.
    machine.mappings.pop();
    machine.pages.truncate((DATA_WINDOWS * PAGES) as usize);
    let (mut memory, mut drive) =
        (vec![0; place(DATA_WINDOWS, 0) as usize], vec![0; BLOCKS as usize * 512]);
    machine.memory.read(0, &mut memory);
    pattern::fill(&mut drive, 0, 0);
    let mut found = memory.clone();
    for step in steps {
        let bus = |address| machine.bus(address, DATA_WINDOWS);
        match step {
            Step::List { at, entries } => {
                let Some(at) = machine.locate(bus(at)) else { continue };
                let entries: Vec<_> = entries.into_iter().map(bus).collect();
                let bytes = entries.as_bytes();
                let bytes = &bytes[..bytes.len().min((PAGE - at % PAGE) as usize)];
                machine.memory.write(at, bytes);
                memory[at as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            Step::Transfer { write, block, blocks, prps } => {
                let (block, blocks) = (u64::from(block), u32::from(blocks) + 1);
                let prps = Prps { first: bus(prps[0]), second: bus(prps[1]) };
                let expected = parts(&machine, &memory, prps, u64::from(blocks) * 512)
                    .filter(|_| block + u64::from(blocks) <= BLOCKS);
                let opcode = if write { io::WRITE } else { io::READ };
                machine.submit(1, Command::transfer(opcode, 1, block, blocks, prps));
                machine.stepper.step(0);
                let status = machine.reap(1).expect("every command completes");
                assert_eq!(status.is_success(), expected.is_some(), "{status}");
                let mut at = block as usize * 512;
                for part in expected.into_iter().flatten() {
                    let (stored, held) = (&mut drive[at..][..part.len()], &mut memory[part]);
                    at += held.len();
                    if write { stored.copy_from_slice(held) } else { held.copy_from_slice(stored) }
                }
                machine.memory.read(0, &mut found);
                assert!(found == memory, "the memory differs from the model");
            }
        }
    }
    machine.assert_contained();
}
