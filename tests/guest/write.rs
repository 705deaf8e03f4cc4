//! For the guests: writes a file to the start of a namespace, through the CPU's queue pair.

use std::{env, error::Error, fs, time::Duration};

use nvm_gpu::internals::{
    dma::{Contiguity, Length},
    volume::{CpuQueue, Target, Volume, VolumeOptions},
};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, drive, namespace, file] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-write DRIVE NSID FILE".into());
    };
    let options =
        VolumeOptions { namespace: namespace.parse()?, writable: true, ..Default::default() };
    let (drive, data) = (Volume::open(&Target::parse(drive.as_ref())?, &options)?, fs::read(file)?);
    let (namespace, length) = (&drive.members()[0].namespace, Length(data.len() as u64));
    let region = drive.allocate(length, Contiguity::Any)?;
    region.memory.write(0, &data);

    // The queue must be made again, on a controller that has lost the right to do DMA.
    let mut queue = CpuQueue::new(&drive, 127, Duration::from_secs(20))?;
    namespace.controller().halt()?;
    drive.members()[0].transport().stop_dma()?;

    queue.write(0, length.0 >> namespace.block_shift(), &region.mappings, 0)?;
    queue.flush()?;
    drop(queue);
    Ok(namespace.controller().shut_down()?)
}
