//! A client that asks a server anything. The server must stay sound, and another client's queues whole.

use std::{io::Write, net::Shutdown, os::unix::net::UnixStream, thread};

use arbitrary::Arbitrary;
use nvm_gpu::internals::{
    dma::{HostMemory, Length},
    spec::{PAGE, registers::DOORBELLS},
    transport::shared::{
        Socket,
        protocol::{Answer, Request, VERSION},
    },
    volume::{self, Target, VolumeOptions},
};
use nvm_gpu_tools::serve::{Session, SharedDrive};

/// Small numbers, so that requests meet each other's sets and memory.
#[derive(Arbitrary, Debug)]
enum Step {
    Reserve(u8),
    Create { set: u8, entries: [u8; 2], pages: Vec<(u8, u8)> },
    Lease(u8, Vec<(u64, u64)>),
    Delete(u8),
    Release(u8),
    Admin { opcode: u8, nsid: u8, page: u8, dwords: [u32; 3] },
    Unmap(u64),
    Read(u64),
    Ring(u8, u8),
    Attach,
}

/// What a client sends: requests, and then on another connection any bytes.
#[derive(Arbitrary, Debug)]
pub struct Input {
    steps: Vec<Step>,
    bytes: Vec<u8>,
}

/// Attaches, and maps some pages. Returns their bus address.
fn attach(session: &mut Session) -> u64 {
    let (_, file) = HostMemory::shareable(Length(16 * PAGE).padded(PAGE).unwrap()).unwrap();
    let requests = [Request::Hello { version: VERSION }, Request::Attach, Request::Map];
    match requests.map(|request| session.answer(request, Some(&file)).unwrap()) {
        [.., Answer::Number(address)] => address,
        answers => panic!("{answers:?}"),
    }
}

/// Runs one input.
pub fn check(Input { steps, bytes }: Input) {
    let options = VolumeOptions { writable: true, threads: 1, ..VolumeOptions::default() };
    let target = Target::parse("emu:size=1M,queues=16".as_ref()).unwrap();
    let drive = SharedDrive::new(volume::own_controller(&target, &options).unwrap(), 2).unwrap();
    let (mut bystander, mut client) = (Session::new(&drive, 1, 0), Session::new(&drive, 2, 0));
    let (theirs, ours) = (attach(&mut bystander), attach(&mut client));
    bystander.answer(Request::Reserve { count: 1 }, None).unwrap();
    let rings = vec![(theirs, theirs + PAGE)];
    bystander
        .answer(Request::Create { set: 1, sq_entries: 2, cq_entries: 2, rings }, None)
        .unwrap();

    let (page, set) =
        (|number: u8| ours + u64::from(number % 20) * PAGE, |id: u8| u16::from(id % 6));
    let stride = u64::from(drive.controller.capabilities().doorbell_stride);
    for step in steps {
        let request = match step {
            Step::Reserve(count) => Request::Reserve { count: (count % 10).into() },
            Step::Create { set: id, entries: [sq, cq], pages } => {
                let rings = pages.iter().take(2).map(|&(sq, cq)| (page(sq), page(cq))).collect();
                Request::Create {
                    set: set(id),
                    sq_entries: sq.into(),
                    cq_entries: cq.into(),
                    rings,
                }
            }
            Step::Lease(id, ranges) => Request::Lease { set: set(id), ranges },
            Step::Delete(id) => Request::Delete { set: set(id) },
            Step::Release(id) => Request::Release { set: set(id) },
            Step::Admin { opcode, nsid, page: number, dwords } => {
                let (mut command, data) = ([0; 16], page(number));
                (command[0], command[1]) = (opcode.into(), nsid.into());
                (command[6], command[7]) = (data as u32, (data >> 32) as u32);
                command[10..13].copy_from_slice(&dwords);
                Request::Admin { command }
            }
            Step::Unmap(address) => {
                Request::Unmap { address: if address % 2 == 0 { theirs } else { address } }
            }
            Step::Read(offset) => Request::Read { offset },
            Step::Ring(doorbell, value) => Request::Ring {
                offset: DOORBELLS + stride * u64::from(doorbell % 16),
                value: value.into(),
            },
            Step::Attach => Request::Attach,
        };
        let _ = client.answer(request, None);
    }
    drop(client);

    let (mut stream, server) = UnixStream::pair().unwrap();
    let session = Session::new(&drive, 3, 0);
    let serving = thread::spawn(move || session.run(&Socket(server)));
    let length = (bytes.len() as u32).to_le_bytes();
    let _ = stream.write_all(&[&length[..], &bytes, &bytes].concat());
    let _ = stream.shutdown(Shutdown::Both);
    serving.join().unwrap();

    let status = drive.status();
    assert_eq!(
        (status.resets, status.clients.len(), drive.controller.free_queue_pairs()),
        (0, 1, 15)
    );
    // Only a queue that still exists takes a doorbell.
    bystander.answer(Request::Ring { offset: DOORBELLS + 3 * stride, value: 0 }, None).unwrap();
}
