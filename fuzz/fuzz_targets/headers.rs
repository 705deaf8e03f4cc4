//! See [`nvm_gpu_fuzz::headers`].

#![no_main]

use nvm_gpu_fuzz::headers::check;

libfuzzer_sys::fuzz_target!(|input: &[u8]| check(input));
