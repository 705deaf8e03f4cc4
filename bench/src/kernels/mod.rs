//! The kernels that put a load on a drive.

#[rustfmt::skip]
pub mod sys;

use nvm_gpu::{internals::cuda::Program, program};

pub const READER: Program = program!(nvm_load_reader, "", "reader.cu", ["load.cuh", "load.h"]);
pub const BLOCK_READER: Program =
    program!(nvm_load_block_reader, "", "block_reader.cu", ["load.cuh", "load.h"]);
pub const IN_ORDER: Program =
    program!(nvm_load_in_order, "", "in_order.cu", ["load.cuh", "load.h"]);
pub const LOCK_STEP: Program =
    program!(nvm_load_lock_step, "", "lock_step.cu", ["load.cuh", "load.h"]);
pub const OVERLAP: Program = program!(nvm_load_overlap, "", "overlap.cu", ["load.cuh", "load.h"]);
pub const ZERO_COPY: Program =
    program!(nvm_load_zero_copy, "", "zero_copy.cu", ["load.cuh", "load.h"]);
