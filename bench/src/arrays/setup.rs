//! The kernels of the array benchmarks, and what runs them.

use std::{path::Path, time::Duration};

use nvm_gpu::{
    Error, Queues, Result,
    internals::{
        cuda::{Grid, Kernel, Program},
        queue::QueueConfig,
        volume::{Target, Volume},
    },
    program,
};
use tempfile::NamedTempFile;
use zerocopy::{Immutable, IntoBytes};

use crate::load::Bench;

pub(super) const SPANS: Program =
    program!(nvm_scan_spans, "", "spans.cu", ["scan.cuh", "params.h"]);
pub(super) const ITEMS: Program =
    program!(nvm_scan_items, "", "items.cu", ["scan.cuh", "params.h"]);
pub(super) const PLAIN: Program =
    program!(nvm_scan_plain, "", "plain.cu", ["scan.cuh", "params.h"]);
pub const RANDOM: Program = program!(nvm_scan_random, "", "random.cu", ["scan.cuh", "params.h"]);
pub(super) const RANDOM_PLAIN: Program =
    program!(nvm_scan_random_plain, "", "random_plain.cu", ["scan.cuh", "params.h"]);
pub(super) const MISS: Program = program!(nvm_miss, "", "miss.cu", ["params.h"]);
pub(super) const SEARCH: Program = program!(
    nvm_search_array,
    "",
    "search.cu",
    ["search.cuh", "params.h", "../../../examples/bfs/search.cuh"]
);
pub(super) const SEARCH_PLAIN: Program = program!(
    nvm_search_plain,
    "",
    "search_plain.cu",
    ["search.cuh", "params.h", "../../../examples/bfs/search.cuh"]
);

pub(super) fn open_queues(bench: &Bench, ctrl: &Path, options: &QueueConfig) -> Result<Queues<()>> {
    let drive = Volume::open(
        &Target::parse(ctrl.as_os_str())?,
        &nvm_gpu_sim::volume_options(Some(&bench.device)),
    )?;
    Queues::open(&bench.device, &drive, options)
}

/// The time that one kernel takes.
///
/// # Safety
/// `params` must be the kernel's structure, and all that it names must be allocated.
pub(super) unsafe fn time<P: IntoBytes + Immutable>(
    queues: &Queues<()>,
    kernel: &Kernel<P>,
    threads: u32,
    params: &P,
) -> Result<Duration> {
    // SAFETY: the caller's promise.
    unsafe { queues.run(kernel, Grid::covering(threads), params, None) }
        .map(|outcome| outcome.elapsed)
}

pub(super) fn temporary(directory: &Path) -> Result<NamedTempFile> {
    NamedTempFile::new_in(directory)
        .map_err(|cause| Error::os(format!("cannot make a file in {}", directory.display()), cause))
}
