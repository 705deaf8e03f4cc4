//! Calls of the CPU on a file that stalls or changes.

use std::{
    os::unix::fs::FileExt,
    sync::mpsc,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Drive, ErrorKind, OpenOptions, Result,
    raw::{Output, Runs},
};
use parking_lot::Mutex;

use crate::{files::evict, rig};

const BYTES: usize = 4 << 20;

fn load(drive: &Drive, progress: impl FnMut(u64, u64) -> Result<()>) -> Result<Vec<u8>> {
    let mut data = vec![0; BYTES];
    let runs = [Runs { offsets: &[0], length: BYTES as u64, place: 0 }];
    // SAFETY: the output has room for the run.
    unsafe { drive.load_raw(&runs, Output::host(data.as_mut_ptr() as u64), progress) }?;
    Ok(data)
}

#[test]
fn a_load_that_a_write_overtakes_fails() {
    let file = rig::file_with(&[1; BYTES]);
    let drive = Drive::open(file.path()).unwrap();
    let overwrite = |_, _| {
        file.as_file().write_all_at(&[2], 0).unwrap();
        Ok(())
    };
    rig::assert_fails(load(&drive, overwrite), "has changed while it was being loaded");
    assert_eq!(load(&drive, |_, _| Ok(())).unwrap()[..2], [2, 1]);
}

#[test]
fn every_wait_for_a_stuck_file_system_ends() {
    let calls: [fn(&Drive) -> Result<()>; 4] = [
        |drive| load(drive, |_, _| Ok(())).map(drop),
        |drive| drive.read_at(&mut [0; 9], 2 << 20),
        |drive| drive.write_at(&[0; 9], 0),
        |drive| drive.flush(),
    ];
    for (number, call) in calls.into_iter().enumerate() {
        let file = rig::file_with(&[1; BYTES]);
        let timeout = Duration::from_millis(if number == 3 { 10 } else { 200 });
        let drive =
            OpenOptions::new().write(number >= 2).timeout(timeout).open(file.path()).unwrap();
        evict(file.as_file(), 0);
        let (release, released) = mpsc::channel::<()>();
        let released = Mutex::new(released);
        drive.file_sets()[0].intercept(Box::new(move |_| {
            let _ = released.lock().recv_timeout(rig::TIMEOUT);
            Ok(usize::MAX)
        }));
        let start = Instant::now();
        assert_eq!(call(&drive).unwrap_err().kind(), ErrorKind::Timeout, "call {number}");
        assert!(start.elapsed() < rig::TIMEOUT / 2, "call {number}");
        drop(release);
    }
}
