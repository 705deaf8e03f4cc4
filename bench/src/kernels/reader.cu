// SPDX-License-Identifier: BSD-2-Clause
// The plain read kernel: each thread reads random chunks with the blocking call.
#include "load.cuh"

NVM_KERNEL(nvm_load_reader, load_params, p) { load::read_chunks(p, p.drive); }
