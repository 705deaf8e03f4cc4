//! See [`nvm_gpu_fuzz::controller`].

#![no_main]

use nvm_gpu_fuzz::controller::{Input, check};

libfuzzer_sys::fuzz_target!(|input: Input| check(input));
