//! See [`nvm_gpu_fuzz::server`].

#![no_main]

use nvm_gpu_fuzz::server::{Input, check};

libfuzzer_sys::fuzz_target!(|input: Input| check(input));
