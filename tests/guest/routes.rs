//! For the guests: makes queues three times over on a drive, while the first of all keep reading.
//! It prints `ready` and waits for a line before it does, and then the path and reason of each.
//! The last are those of a table with a cache of CACHE bytes.

use std::{
    env,
    error::Error,
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use nvm_gpu::{
    Command, Drive, Info, Path, QueueOptions, TableOptions,
    internals::{
        cuda::{DeviceMemory, Stream},
        dma::Length,
        units::parse_size,
    },
    raw::{Gpu, Indices, Output},
};
use nvm_gpu_sim::Simulator;
// It has the kernel.
use nvm_gpu_tests as _;

#[path = "../src/script/command.rs"]
mod command;
#[rustfmt::skip]
#[path = "../src/script/sys.rs"]
mod sys;

fn show(Info { path, reason, .. }: &Info) {
    println!("{}: {reason}", path.map_or("none".into(), |path| path.to_string()));
}

fn gather_cached(drive: &Drive, cache: u64, wanted: &[u8]) -> nvm_gpu::Result<()> {
    let device = Simulator::with_threads(1);
    let (list, out) =
        (DeviceMemory::with(&device, &[0u64])?, DeviceMemory::new(&device, Length(512))?);
    let (address, padding) = (list.address(), None);
    let indices = Indices { address, count: 1, stride: 8, bytes: 8, signed: false, padding };
    let table = TableOptions::new(512).cache(cache).open(drive)?;
    let output = Output::device(Gpu::from_device(device), Stream(0), out.address());
    // SAFETY: the memory is the device's, and the call waits for the kernel.
    unsafe { table.gather_raw(indices, output, true) }?;
    assert!(out.to_vec::<u8>(0, 512)? == wanted, "the gather read other data");
    drive.info().map(|info| show(&info))
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, cache] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-routes DRIVE CACHE".into());
    };
    let (drive, gpu, mut block) = (Drive::open(name)?, nvm_gpu_sim::shared_gpu(), [0; 512]);
    drive.read_at(&mut block, 0)?;
    let bystander = QueueOptions::new().requests(1).path(Path::Staged).create_raw(&drive, &gpu)?;
    let done = AtomicBool::new(false);
    let keep_reading = || {
        let read = Command { opcode: 2, ..Command::default() };
        while !done.load(Relaxed) {
            let mut reads = [(read, vec![0xee; 512])];
            command::send(&bystander, &mut reads).1.expect("the other queues were disturbed");
            assert!(reads[0].1 == block, "the other queues read other data");
        }
    };
    let make_queues = || -> Result<(), Box<dyn Error>> {
        println!("ready");
        io::stdin().read_line(&mut String::new())?;
        for _ in 0..2 {
            show(QueueOptions::new().requests(32).create_raw(&drive, &gpu)?.info());
        }
        Ok(gather_cached(&drive, parse_size(cache)?, &block)?)
    };
    thread::scope(|scope| {
        scope.spawn(keep_reading);
        let made = make_queues();
        done.store(true, Relaxed);
        made
    })
}
