//! The stable interface, as a program uses it.

mod checkpoints;
mod exit;
mod gpu;
mod graphs;
mod lists;
mod loads;
mod row_cache;
mod slots;
pub mod tables;

use std::{fs, time::Duration};

use nix::{
    libc,
    sys::resource::{Resource, setrlimit},
};
use nvm_gpu::{Drive, ErrorKind, OpenOptions};

use crate::{
    files::sandbox::{Needs, isolated},
    rig,
};

fn random_file(bytes: usize) -> (tempfile::NamedTempFile, Vec<u8>) {
    let (file, mut data) = (tempfile::NamedTempFile::new().unwrap(), vec![0; bytes]);
    fastrand::Rng::with_seed(1).fill(&mut data);
    fs::write(&file, &data).unwrap();
    (file, data)
}

#[test]
fn threads_read_and_write_any_range_of_one_file() {
    const PART: usize = 2_500_001;
    let (file, mut model) = random_file(3 * PART);
    let drive = OpenOptions::new().write(true).open(file.path()).unwrap();
    std::thread::scope(|threads| {
        for (number, part) in model.chunks_mut(PART).enumerate() {
            let (drive, mut random) = (&drive, fastrand::Rng::with_seed(number as u64));
            threads.spawn(move || {
                for most in [0, 1, 700, 70_000, PART].repeat(8) {
                    let length = random.usize(most / 2..=most);
                    let start = random.usize(..=PART - length);
                    let (range, offset) = (start..start + length, (number * PART + start) as u64);
                    let mut found = vec![0xee; length];
                    drive.read_at(&mut found, offset).unwrap();
                    assert!(found == part[range.clone()], "{length} bytes at {offset}");
                    random.fill(&mut part[range.clone()]);
                    drive.write_at(&part[range], offset).unwrap();
                }
            });
        }
    });
    drive.flush().unwrap();
    assert!(fs::read(&file).unwrap() == model);
}

#[test]
fn every_shape_of_controller_serves_a_long_read() {
    for name in ["emu:block=64K,mdts=64K", "emu:mdts=8K,mqes=2", "emu:block=4K,reorder=1"] {
        let mut words = vec![0u64; 400_000];
        let bytes = zerocopy::IntoBytes::as_mut_bytes(&mut words[..]);
        Drive::open(name).unwrap().read_at(bytes, 8).unwrap();
        assert!(words.into_iter().eq((9..).step_by(8).take(400_000)), "{name}");
    }
}

#[test]
fn a_failure_has_its_kind_and_leaves_the_drive_usable() {
    assert_eq!(Drive::open("emu-gpu").unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(Drive::open("/no/file").unwrap_err().raw_os_error(), Some(libc::ENOENT));
    let mut options = OpenOptions::new();
    assert_eq!(options.timeout(Duration::MAX).open("emu").unwrap_err().kind(), ErrorKind::Usage);

    let drive = options.timeout(Duration::from_millis(500)).open("emu:drop=1,error-lba=9").unwrap();
    let mut word = [0; 8];
    assert_eq!(drive.read_at(&mut word, 0).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(drive.read_at(&mut word, 9 * 512).unwrap_err().nvme_status(), Some(0x281));
    assert_eq!(drive.read_at(&mut word, u64::MAX).unwrap_err().kind(), ErrorKind::Invalid);
    assert!(drive.write_at(&word, 0).unwrap_err().message().contains("reading only"));
    drive.read_at(&mut word, 16).unwrap();
    assert_eq!(u64::from_le_bytes(word), 17);
}

#[test]
fn a_closed_drive_gives_up_its_file_and_refuses_every_clone() {
    let (file, _) = random_file(4096);
    let open = || OpenOptions::new().write(true).open(file.path());
    let drive = open().unwrap();
    let clone = drive.clone();
    rig::assert_fails(open(), "another writer has locked it");
    drive.close().unwrap();
    rig::assert_fails(clone.read_at(&mut [0], 0), "the drive is closed");
    clone.close().unwrap();
    open().unwrap();
}

#[test]
fn a_limit_on_threads_is_named_with_its_errno() {
    isolated(Needs::Nothing, || {
        // SAFETY: it takes no pointer. It fails for a user other than root, whom limits bind already.
        unsafe { libc::setuid(65534) };
        setrlimit(Resource::RLIMIT_NPROC, 1, 1).unwrap();
        let error = Drive::open("emu").and_then(|drive| drive.read_at(&mut [0], 0));
        let error = error.unwrap_err();
        assert!(error.message().contains("cannot start a controller thread"), "{error}");
        assert_eq!(error.raw_os_error(), Some(libc::EAGAIN));
    });
}

/// Programs rely on these, so losing one must not compile.
const _: fn() = || {
    fn is_shared<T: Send + Sync>() {}
    fn is_sent<T: Send>() {}
    is_shared::<(Drive, nvm_gpu::Table, nvm_gpu::Buffer, nvm_gpu::Error)>();
    is_sent::<nvm_gpu::Queues>();
};
