//! See [`nvm_gpu_fuzz::namespace`].

#![no_main]

use nvm_gpu_fuzz::namespace::{Input, check};

libfuzzer_sys::fuzz_target!(|input: Input| check(input));
