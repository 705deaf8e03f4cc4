//! See [`nvm_gpu_fuzz::specifications`].

#![no_main]

use nvm_gpu_fuzz::specifications::check;

libfuzzer_sys::fuzz_target!(|input: &str| check(input));
