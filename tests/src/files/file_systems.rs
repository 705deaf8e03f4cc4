//! File systems on which the usual way to read would waste memory or time.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use nix::{
    libc,
    sys::resource::{UsageWho, getrusage},
};
use nvm_gpu::internals::file::Engine;

use super::{
    evict, intercept, open,
    sandbox::{Mount, Needs, isolated},
};
use crate::rig;

#[test]
#[ignore = "needs the right to mount; scripts/test.sh runs it where it can"]
fn with_mounts_reading_a_sparse_tmpfs_file_allocates_none_of_its_holes() {
    isolated(Needs::Tmpfs, || {
        let mount = Mount::tmpfs(64 << 20);
        let (path, mut wanted) = (mount.sparse_file(8 << 20), vec![0; 8 << 20]);
        File::options().write(true).open(&path).unwrap().write_all_at(&[7; 9000], 5000).unwrap();
        wanted[5000..14000].fill(7);
        let (drive, mut found) = (nvm_gpu::Drive::open(&path).unwrap(), vec![1; 8 << 20]);
        drive.read_at(&mut found[..4096], 8192).unwrap();
        drive.read_at(&mut found, 0).unwrap();
        assert!(found == wanted);
        // The mapping's last page is touched, to notice a truncation.
        assert!(512 * fs::metadata(&path).unwrap().blocks() <= 4 * 4096);
    });
}

#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_a_small_read_of_a_4kn_disk_takes_one_call() {
    isolated(Needs::LoopDevices, || {
        let (mount, data) = (Mount::ext4_on_4kn(), rig::random_bytes(1, 1 << 20));
        let path = mount.path().join("drive");
        fs::write(&path, &data).unwrap();
        evict(&File::open(&path).unwrap(), 0);
        let (drive, calls) = (open(&path, Engine::Auto, false), Arc::new(AtomicU32::new(0)));
        let count = calls.clone();
        intercept(&drive, move |_| Ok(usize::MAX).inspect(|_| _ = count.fetch_add(1, Relaxed)));
        assert!(rig::read(&drive, 1001, 1).unwrap() == data[1001 * 512..][..512]);
        assert_eq!(calls.load(Relaxed), 1);
    });
}

#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_a_cached_file_of_another_user_on_overlayfs_is_not_read_again() {
    isolated(Needs::LoopDevices, || {
        let (lower, data) = (Mount::ext4(), rig::random_bytes(1, 4 << 20));
        fs::write(lower.path().join("drive"), &data).unwrap();
        let overlay = Mount::overlay(lower.path());
        // SAFETY: it takes no pointer.
        let become_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
        become_user(65534);
        let drive = open(overlay.path().join("drive"), Engine::Auto, false);
        let sectors_read = || getrusage(UsageWho::RUSAGE_SELF).unwrap().block_reads();
        let before = sectors_read();
        let found = rig::read(&drive, 0, data.len() as u64 / 512);
        let read = sectors_read() - before;
        become_user(0);
        assert!(found.unwrap() == data);
        assert_eq!(read, 0);
    });
}
