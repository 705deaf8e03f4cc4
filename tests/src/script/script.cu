// SPDX-License-Identifier: BSD-2-Clause
// Scripts on queues that all threads share.
#include "script.cuh"

NVM_KERNEL(nvm_script, script_params, params) { script::follow(params, params.drive); }
