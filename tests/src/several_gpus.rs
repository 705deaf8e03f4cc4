//! One drive with queues for two GPUs at once. Two contexts on one card play them, or two CPU simulators.

use std::{
    ptr,
    sync::{Arc, Barrier, mpsc},
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::{
    cudarc::driver::sys as cu,
    internals::{
        cuda::{self, CudaDevice, Device},
        queue::{Path, QueueConfig},
    },
};
use nvm_gpu_sim::Simulator;

use crate::{
    rig,
    script::{Player, Stress, step, sys::*},
};

type Two = [Arc<dyn Device>; 2];

struct OwnContext(usize);

impl Drop for OwnContext {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the device that used it is gone.
        let _ = unsafe { cu::cuCtxDestroy_v2(self.0 as cu::CUcontext) };
    }
}

fn new_context() -> Arc<dyn Device> {
    assert!(cuda::count().unwrap() > 0);
    let mut context = ptr::null_mut();
    // SAFETY: each call stores one handle, and the guard keeps the context for the device.
    unsafe {
        cu::cuCtxCreate_v2(&mut context, 0, 0).result().unwrap();
        cu::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result().unwrap();
        Arc::new(CudaDevice::in_context(context, Box::new(OwnContext(context as usize))).unwrap())
    }
}

fn options(timeout: Duration) -> QueueConfig {
    QueueConfig { path: Some(Path::Staged), queues: Some(2), timeout, ..QueueConfig::default() }
}

/// Both work on blocks of their own at once. Then each takes over the other's, and the second goes on
/// after the first has closed.
fn each_reads_what_the_other_wrote(devices: Two) {
    let alone = rig::open("emu:reorder=1", &rig::writable());
    for drive in [alone, rig::stripe_for(&devices[0], &["emu", "emu:reorder=1"], 4096)] {
        let stress = |seed, half: usize| Stress {
            seed,
            threads: 100,
            bursts: 3,
            longest_burst: 3,
            most_blocks: 12,
            in_step: false,
            first_block: (half as u64) << 20,
        };
        let mut players =
            devices.each_ref().map(|device| Player::new(device, &drive, &options(rig::TIMEOUT)));
        let mut models =
            [0, 1].map(|half| rig::pattern_bytes(half << 29, stress(0, 0).bytes(&drive)));
        for round in 0..2 {
            let start = &Barrier::new(2);
            thread::scope(|scope| {
                for (half, (player, model)) in players.iter_mut().zip(&mut models).enumerate() {
                    scope.spawn(move || {
                        start.wait();
                        stress(2 * round + half as u64, half).play(player, model)
                    });
                }
            });
            players.reverse();
        }
        let [first, mut second] = players;
        drop(first);
        stress(9, 0).play(&mut second, &mut models[0]);
        for (half, model) in (0..).zip(models) {
            assert!(rig::read(&drive, half << 20, model.len() as u64 >> 9).unwrap() == model);
        }
    }
}

/// Commands 1 and 2 prove the two paths, and neither of the next two completes.
fn a_reset_for_one_ends_the_kernel_of_the_other(devices: Two) {
    let drive = rig::open("emu:late=3@600s,drop=4", &rig::writable());
    let mut patient = Player::new(&devices[0], &drive, &options(10 * rig::TIMEOUT));
    let mut hasty = Player::new(&devices[1], &drive, &options(Duration::from_millis(300)));
    let read = |player: &mut Player| player.play_alone(&mut [vec![step(SCRIPT_READ, 8, 1, 0)]]);
    let start = Instant::now();
    thread::scope(|scope| {
        let (running, reports) = mpsc::channel();
        let patient = &mut patient;
        let waiting = scope.spawn(move || {
            let buffer = patient.queues.buffer(512).unwrap();
            patient.play(
                &buffer,
                &mut [vec![step(SCRIPT_READ, 8, 1, 0)]],
                Some(&mut |_| _ = running.send(())),
            )
        });
        // The host has now looked twice at the first kernel, which is waiting.
        assert_eq!(reports.iter().take(2).count(), 2);
        rig::assert_fails(read(&mut hasty), "did not complete within 300ms");
        rig::assert_fails(waiting.join().unwrap(), "was reset while a kernel used it");
    });
    assert!(start.elapsed() < rig::TIMEOUT);
    assert_eq!([&mut patient, &mut hasty].map(|player| read(player).unwrap().commands), [1, 1]);
}

macro_rules! on_two {
    ($($name:ident),*) => {
        mod host {
            $(#[test]
            fn $name() {
                super::$name([1, 1].map(super::Simulator::with_threads));
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
            fn $name() {
                super::$name([super::new_context(), super::new_context()]);
            })*
        }
    };
}

on_two![each_reads_what_the_other_wrote, a_reset_for_one_ends_the_kernel_of_the_other];
