//! See [`nvm_gpu_fuzz::transfers`].

#![no_main]

use nvm_gpu_fuzz::transfers::{Input, check};

libfuzzer_sys::fuzz_target!(|input: Input| check(input));
