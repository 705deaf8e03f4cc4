//! For the guests: a CPU queue pair times out on a throttled namespace, and then serves again.

use std::{env, error::Error, thread, time::Duration};

use nvm_gpu::{
    ErrorKind,
    dma::{Contiguity, Length},
    driver::QueuePair,
    pattern,
    spec::PAGE,
    storage::{Drive, DriveOptions, Target},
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
        DriveOptions { namespace: namespace.parse()?, writable: true, ..Default::default() };
    let drive = Drive::open(&Target::parse(drive.as_ref())?, &options)?;
    let (namespace, shift) = (drive.namespace(), drive.namespace().block_shift());
    let region = drive.transport().allocate(Length(TOO_MUCH).padded(PAGE)?, Contiguity::Any)?;
    let mut queue = QueuePair::new(namespace, 8, Duration::from_secs(1))?;

    let error = queue.read(0, TOO_MUCH >> shift, &region.mapping, 0).expect_err("it is throttled");
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");

    // The buffer is ours again, so the command that was held back must never land in it.
    let mut data = vec![0; TOO_MUCH as usize];
    pattern::fill(&mut data, 0, fastrand::u16(1..));
    region.memory.write(0, &data);
    thread::sleep(REST);
    let mut found = vec![0; data.len()];
    region.memory.read(0, &mut found);
    assert!(found == data, "the drive wrote to the buffer after the timeout");

    queue.write(0, PAGE >> shift, &region.mapping, 0)?;
    queue.read(0, PAGE >> shift, &region.mapping, PAGE)?;
    region.memory.read(PAGE, &mut found[..PAGE as usize]);
    assert!(found == data, "the read did not return what was written");
    Ok(())
}
