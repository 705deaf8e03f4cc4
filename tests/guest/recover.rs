//! For the guests: a CPU queue pair times out on a throttled namespace, and then serves again.

use std::{env, error::Error, thread, time::Duration};

use nvm_gpu::{
    ErrorKind,
    internals::{
        dma::{Contiguity, Length},
        pattern,
        spec::PAGE,
        volume::{CpuQueue, Target, Volume, VolumeOptions},
    },
};

/// Two commands, of which the throttle holds the second back for two seconds.
const TOO_MUCH: u64 = 1 << 20;
/// How long the throttle takes to forget them.
const REST: Duration = Duration::from_secs(4);

fn main() -> Result<(), Box<dyn Error>> {
    let [_, drive, namespace] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-recover DRIVE NSID".into());
    };
    let options =
        VolumeOptions { namespace: namespace.parse()?, writable: true, ..Default::default() };
    let drive = Volume::open(&Target::parse(drive.as_ref())?, &options)?;
    let (region, shift) = (drive.allocate(Length(TOO_MUCH), Contiguity::Any)?, drive.block_shift());
    let mut queue = CpuQueue::new(&drive, 8, Duration::from_secs(1))?;

    let error = queue.read(0, TOO_MUCH >> shift, &region.mappings, 0).expect_err("it is throttled");
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");

    // The buffer is ours again, so the command that was held back must never land in it.
    let mut data = vec![0; TOO_MUCH as usize];
    pattern::fill(&mut data, 0, fastrand::u16(1..));
    region.memory.write(0, &data);
    thread::sleep(REST);
    let mut found = vec![0; data.len()];
    region.memory.read(0, &mut found);
    assert!(found == data, "the drive wrote to the buffer after the timeout");

    queue.write(0, PAGE >> shift, &region.mappings, 0)?;
    queue.read(0, PAGE >> shift, &region.mappings, PAGE)?;
    region.memory.read(PAGE, &mut found[..PAGE as usize]);
    assert!(found == data, "the read did not return what was written");
    Ok(())
}
