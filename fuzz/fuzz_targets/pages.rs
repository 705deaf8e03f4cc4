//! See [`nvm_gpu_fuzz::pages`].

#![no_main]

use nvm_gpu_fuzz::pages::check;

libfuzzer_sys::fuzz_target!(|input: &[u8]| check(input));
