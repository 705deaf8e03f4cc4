//! What can happen to a file under its drive. Each is an error that names the cause, and no signal.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use nix::{
    errno::Errno,
    sys::resource::{Resource, getrlimit, setrlimit},
};
use nvm_gpu::internals::{
    cuda::Device,
    file::{Action, Engine, Mapped, OpenFile},
    queue::QueueConfig,
};
use parking_lot::Mutex;

use super::{
    ENGINES, evict, intercept, open,
    sandbox::{Mount, Needs, isolated, run},
    try_open,
};
use crate::{
    rig::{self, assert_fails},
    script::{Player, step, sys::*},
};

on_simulator_and_gpu![a_kernel_is_told_the_cause];

fn a_kernel_is_told_the_cause(device: &Arc<dyn Device>) {
    for engine in ENGINES {
        let file = rig::file_with(&[1; 1 << 20]);
        let mut player = Player::new(device, &open(&file, engine, true), &QueueConfig::default());
        file.as_file().set_len(10).unwrap();
        for action in [SCRIPT_READ, SCRIPT_WRITE] {
            let result = player.play_alone(&mut [vec![step(action, 1, 1, 0)]]);
            assert_fails(result, "the file is now 10 bytes, and was 1048576");
        }
    }
}

#[test]
fn a_truncation_inside_a_page_never_reads_as_zeros() {
    let cuts =
        [(16384, 10), (16384, 4096 + 700), (16384, 12288 + 700), (16384, 16383), (3000, 700)];
    for engine in ENGINES {
        for (length, cut) in cuts {
            let data = rig::random_bytes(1, length);
            let file = rig::file_with(&data);
            let (drive, block) = (open(&file, engine, false), cut / 512);
            let baseline = Mapped::new(&OpenFile::open(file.path()).unwrap()).unwrap();
            rig::read(&drive, 0, length as u64 / 512).unwrap();
            file.as_file().set_len(cut).unwrap();
            assert_fails(rig::read(&drive, block, 1), &format!("the file is now {cut} bytes"));
            assert_fails(baseline.read(cut, &mut [0]), "the file has shrunk");
            if block > 0 {
                assert!(rig::read(&drive, 0, block).unwrap() == data[..block as usize * 512]);
            }
        }
    }
}

#[test]
fn a_write_does_not_regrow_a_truncated_file() {
    for engine in ENGINES {
        let file = rig::file_with(&[1; 16384]);
        let drive = open(&file, engine, true);
        file.as_file().set_len(10).unwrap();
        assert_fails(rig::write(&drive, 24, &[2; 4096]), "the file is now 10 bytes");
        assert_eq!(fs::read(&file).unwrap(), [1; 10], "{engine}");
        // Its length is back, but what was written before is not.
        file.as_file().set_len(16384).unwrap();
        assert_fails(rig::queue(&drive).flush(), "truncated");
        assert_fails(drive.members()[0].namespace.controller().shut_down(), "closing");
    }
}

#[test]
fn a_truncation_that_races_a_write_fails_it_and_hides_the_hole() {
    for engine in ENGINES {
        let file = rig::file_with(&[1; 16384]);
        let (drive, other) = (open(&file, engine, true), file.reopen().unwrap());
        intercept(&drive, move |_| other.set_len(10).map(|()| usize::MAX));
        assert_fails(rig::write(&drive, 16, &[2; 4096]), "the file is now 12288 bytes");
        assert_fails(rig::read(&drive, 8, 1), "truncated during a write");
    }
}

#[test]
fn a_deleted_or_replaced_file_still_reads_and_takes_no_write() {
    for engine in ENGINES {
        for replace in [false, true] {
            let data = rig::random_bytes(1, 16384);
            let file = rig::file_with(&data);
            let drive = open(&file, engine, true);
            evict(file.as_file(), 0);
            match replace {
                true => drop(rig::file_with(&[0; 512]).persist(&file).unwrap()),
                false => fs::remove_file(&file).unwrap(),
            }
            assert_fails(rig::write(&drive, 0, &[2; 4096]), "deleted or replaced");
            assert_fails(rig::queue(&drive).flush(), "deleted or replaced");
            assert!(rig::read(&drive, 0, 32).unwrap() == data, "{engine}");
        }
    }
}

#[test]
fn a_renamed_file_and_one_that_never_had_a_name_take_writes() {
    use std::os::fd::AsRawFd;
    for engine in ENGINES {
        let (file, nameless) =
            (rig::file_with(&[0; 4096]), tempfile::tempfile_in("/var/tmp").unwrap());
        nameless.set_len(4096).unwrap();
        let by_descriptor = format!("/proc/self/fd/{}", nameless.as_raw_fd());
        let (drives, new_name) =
            ([open(&file, engine, true), open(by_descriptor, engine, true)], rig::file_with(&[]));
        fs::rename(&file, &new_name).unwrap();
        for (drive, file) in drives.iter().zip([file.as_file(), &nameless]) {
            rig::write(drive, 0, &[2; 4096]).unwrap();
            let mut found = [0; 4096];
            file.read_exact_at(&mut found, 0).unwrap();
            assert_eq!(found, [2; 4096], "{engine}");
        }
    }
}

fn fills_up_and_recovers(mount: &Mount, engine: Engine) {
    let drive = open(mount.sparse_file(1 << 20), engine, true);
    let ballast = mount.fill();
    let data = rig::random_bytes(1, 1 << 20);
    let full = rig::write(&drive, 0, &data);
    assert_eq!(full.as_ref().unwrap_err().raw_os_error(), Some(Errno::ENOSPC as i32));
    assert_fails(full, "No space left on device");
    // On tmpfs, even a mapped read of a hole needs space.
    assert!(rig::read(&drive, 2000, 8).unwrap() == [0; 4096], "{engine}");
    fs::remove_file(ballast).unwrap();
    run("sync -f", &[mount.path()]);
    rig::write(&drive, 0, &data).unwrap();
    assert!(rig::read(&drive, 0, 2048).unwrap() == data, "{engine}");
}

#[test]
#[ignore = "needs the right to mount; scripts/test.sh runs it where it can"]
fn with_mounts_a_full_tmpfs_fails_writes_until_there_is_room() {
    isolated(Needs::Tmpfs, || {
        // Before Linux 6.6, tmpfs has no `O_DIRECT`. Auto still covers the rest of that engine.
        for engine in [Engine::Auto, Engine::Mmap, Engine::Pread] {
            fills_up_and_recovers(&Mount::tmpfs(2 << 20), engine);
        }
    });
}

#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_a_full_disk_fails_writes_until_there_is_room() {
    isolated(Needs::LoopDevices, || {
        ENGINES.into_iter().for_each(|engine| fills_up_and_recovers(&Mount::ext4(), engine));
    });
}

#[test]
#[ignore = "needs the right to mount; scripts/test.sh runs it where it can"]
fn with_mounts_a_read_only_file_system_serves_reads_and_refuses_a_writer() {
    isolated(Needs::Tmpfs, || {
        let (mount, data) = (Mount::tmpfs(1 << 20), rig::random_bytes(1, 8192));
        let path = mount.path().join("drive");
        fs::write(&path, &data).unwrap();
        run("mount --bind -o remount,ro", &[mount.path()]);
        for engine in ENGINES {
            assert_fails(try_open(&path, engine, true), "for writing: Read-only file system");
        }
        let drive = open(&path, Engine::Auto, false);
        assert!(rig::read(&drive, 0, 16).unwrap() == data);
        rig::queue(&drive).flush().unwrap();
    });
}

#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_a_file_system_that_turns_read_only_fails_writes_and_flushes() {
    isolated(Needs::LoopDevices, || {
        for engine in ENGINES {
            let mount = Mount::ext4();
            let drive = open(mount.sparse_file(8192), engine, true);
            rig::write(&drive, 0, &[1; 8192]).unwrap();
            // What ext4 does by itself when its disk fails.
            run("mount -o remount,abort", &[mount.path()]);
            // Kernels differ in the error that they give from then on.
            let errors = [rig::write(&drive, 0, &[2; 4096]), rig::queue(&drive).flush()];
            for error in errors.map(|result| result.unwrap_err().to_string()) {
                let causes = ["Read-only file system", "Input/output error"];
                assert!(causes.iter().any(|cause| error.contains(cause)), "{engine}: {error}");
            }
        }
    });
}

#[test]
fn a_write_past_the_size_limit_is_an_error_and_no_sigxfsz() {
    isolated(Needs::Nothing, || {
        let file = rig::file_with(&[0; 65536]);
        setrlimit(Resource::RLIMIT_FSIZE, 10_000, getrlimit(Resource::RLIMIT_FSIZE).unwrap().1)
            .unwrap();
        for engine in ENGINES {
            let drive = open(&file, engine, true);
            for block in [16, 64] {
                assert_fails(rig::write(&drive, block, &[1; 4096]), "ulimit -f");
            }
            rig::write(&drive, 0, &[1; 8192]).unwrap();
        }
    });
}

#[test]
fn short_and_interrupted_calls_lose_nothing() {
    for (seed, engine) in (0..).zip(ENGINES) {
        let mut model = rig::random_bytes(seed, 256 << 10);
        let file = rig::file_with(&model);
        evict(file.as_file(), 0);
        let (drive, random) =
            (open(&file, engine, true), Mutex::new(fastrand::Rng::with_seed(seed)));
        intercept(&drive, move |action| {
            let mut random = random.lock();
            match random.u8(..6) {
                0 => Err(Errno::EINTR.into()),
                1 if action != Action::Flush => Err(Errno::EAGAIN.into()),
                2 => Ok(512 * random.usize(1..16)),
                _ => Ok(random.usize(1..9000)),
            }
        });
        rig::exercise_cpu_queue(&drive, &mut model, seed, 16);
        assert!(fs::read(&file).unwrap() == model, "{engine}");
    }
}

#[test]
fn a_failed_call_fails_its_own_command() {
    // The mapped engine makes no call to read.
    for engine in [Engine::Auto, Engine::IoUring, Engine::Pread] {
        let file = rig::file_with(&[1; 8192]);
        evict(file.as_file(), 0);
        let (drive, failing) = (open(&file, engine, true), Arc::new(AtomicBool::new(true)));
        let fails = failing.clone();
        intercept(&drive, move |_| match fails.load(Relaxed) {
            true => Err(io::Error::from(Errno::ESTALE)),
            false => Ok(usize::MAX),
        });
        let stale = rig::read(&drive, 0, 8);
        assert_eq!(stale.as_ref().unwrap_err().raw_os_error(), Some(Errno::ESTALE as i32));
        assert_fails(stale, "the file cannot be read: Stale file handle");
        assert_fails(rig::write(&drive, 0, &[2; 512]), "cannot be written: Stale file handle");
        failing.store(false, Relaxed);
        rig::write(&drive, 0, &[2; 512]).unwrap();
        assert_eq!(rig::read(&drive, 0, 2).unwrap(), [[2; 512], [1; 512]].concat());
    }
}

#[test]
fn a_second_writer_is_refused_by_any_name_and_a_reader_is_not() {
    for engine in ENGINES {
        let file = rig::file_with(&[0; 4096]);
        let link = tempfile::Builder::new()
            .make_in("/var/tmp", |path| fs::hard_link(&file, path))
            .unwrap();
        let first = open(&file, engine, true);
        rig::write(&first, 0, &[1; 4096]).unwrap();
        assert_eq!(rig::read(&open(&file, engine, false), 0, 8).unwrap(), [1; 4096]);
        // Closing any descriptor would end a lock that belonged to the process.
        drop(File::open(&file));
        assert_fails(try_open(link.path(), engine, true), "another writer has locked it");
        drop(first);
        rig::write(&open(link.path(), engine, true), 0, &[2; 4096]).unwrap();
    }
}
