//! nvm-cuda-bench, run as its users run it.

/// Makes two tests of each function that takes a `--gpu` flag: one on the host build, one on GPU 0.
macro_rules! on_host_and_gpu {
    ($($name:ident),* $(,)?) => {
        mod host {
            $(#[test]
            fn $name() {
                super::$name("--gpu=cpu");
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
            fn $name() {
                super::$name("--gpu=0");
            })*
        }
    };
}

mod bad_input;
mod faults;
mod files;
mod reports;
mod resources;
mod run;
mod sweeps;
mod writes;
