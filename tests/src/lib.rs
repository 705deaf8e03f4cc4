//! Tests of the driver and the device header. They are one program, which `scripts/test-gpu.sh` can
//! carry to a machine without cargo.

#![cfg(test)]

/// Makes two tests of each function that takes a device: one on the CPU simulator, one on GPU 0.
macro_rules! on_simulator_and_gpu {
    ($($name:ident),* $(,)?) => {
        mod simulator {
            $(#[test]
            fn $name() {
                super::$name(&nvm_gpu_sim::Simulator::with_threads(2));
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
            fn $name() {
                super::$name(&nvm_gpu_sim::open_gpu(0).unwrap());
            })*
        }
    };
}

mod api;
mod array;
mod bringup;
mod commands;
mod compilers;
mod cpu_queue;
mod device_faults;
mod device_queue;
mod extents;
mod fences;
mod files;
mod interleavings;
mod interposer;
mod layers;
mod qemu;
mod races;
mod real_drives;
mod recovery;
mod rig;
mod routes;
mod script;
mod several_gpus;
mod soak;
mod strictness;
mod stripes;
