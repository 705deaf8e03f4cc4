//! The launch of the kernel that reads pinned rows.

use super::sys;
use crate::{
    Result,
    cuda::{DeviceInfo, Program},
    nvme::{dma::Length, volume::Rows},
};

/// The kernel that reads pinned rows.
pub const IN_PLACE: Program = crate::program!(
    nvm_gather_in_place,
    "",
    "in_place.cu",
    ["in_place.cuh", "indices.cuh", "kernel.h"]
);

/// How `rows` are cut into chunks.
pub fn row_chunks(rows: &Rows) -> sys::nvm_row_chunks {
    // A long row is worth some idle threads, so that each warp's loads are whole PCIe reads.
    let alignment = if rows.row_bytes >= 256 { 128 } else { 16 };
    // Even a row of no bytes has a chunk, which checks its index.
    sys::nvm_row_chunks { alignment, per_row: (rows.widest_span(alignment) / 16).max(1) }
}

/// The kernel's parameters for a `batch` of `rows`.
pub fn plan(
    device: &DeviceInfo,
    batch: sys::nvm_gather_batch,
    rows: &Rows,
) -> Result<sys::nvm_gather_in_place_params> {
    let chunks = row_chunks(rows);
    let Length(count) = Length::product("the batch", &[batch.count, chunks.per_row])?;
    // With more threads, the loads in flight are spread over more pages than the GPU can translate.
    let most = u64::from(device.resident_threads / 8);
    let threads = device.threads_for(count.min(most)).into();
    Ok(sys::nvm_gather_in_place_params { batch, chunks, threads })
}
