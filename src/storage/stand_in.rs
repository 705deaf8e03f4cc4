//! Lets the tests of the C and Python interfaces run their GPU code where there is no GPU.

use std::{env, sync::Arc};

use crate::gpu::{Device, host::HostDevice};

/// The host build, if `NVM_TEST_HOST_BUILD` asks that it play the GPU.
pub fn stand_in() -> Option<Arc<dyn Device>> {
    env::var_os("NVM_TEST_HOST_BUILD").map(|_| HostDevice::with_threads(1))
}
