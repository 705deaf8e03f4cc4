//! A caller's array: where its items are, and whether it can be indices or an output.

use std::{slice, sync::Arc};

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType};
use nvm_gpu::{
    Result,
    raw::{Indices, Input, Output, Stream},
};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    call::{self, usage},
    dlpack::Imported,
};

/// An array's extent in one dimension, and the bytes from each item there to the next.
type Dimension = (u64, i64);

/// Merges `dimensions` into one, if their items are evenly spaced. One item or none gets the stride `usual`.
fn flatten(dimensions: &[Dimension], usual: i64) -> Option<Dimension> {
    if dimensions.iter().any(|&(extent, _)| extent == 0) {
        return Some((0, usual));
    }
    let mut inward = dimensions.iter().rev().filter(|&&(extent, _)| extent > 1);
    let innermost = inward.next().copied().unwrap_or((1, usual));
    inward.try_fold(innermost, |(count, step), &(extent, stride)| {
        let follows = step.checked_mul(count.try_into().ok()?)? == stride;
        follows.then_some((count.checked_mul(extent)?, step))
    })
}

/// An array that is borrowed from another library.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Tensor {
    pub memory: Arc<Imported>,
    pub address: u64,
    /// The index of its GPU, or none in host memory.
    #[pyo3(get)]
    pub device: Option<u32>,
    dimensions: Vec<Dimension>,
    item_bytes: u64,
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        let memory = Imported::take(capsule)?;
        let tensor = memory.tensor;
        let device = match tensor.device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(tensor.device.device_id as u32),
            DLDeviceType(other) => {
                let text = format!("DLPack's device type {other} is neither the CPU nor CUDA");
                return Err(PyValueError::new_err(text));
            }
        };
        let bits = u64::from(tensor.dtype.bits) * u64::from(tensor.dtype.lanes);
        if bits == 0 || bits % 8 != 0 {
            return Err(PyValueError::new_err("an item must be a whole number of bytes"));
        }
        let item_bytes = bits / 8;
        let numbers = |start: *mut i64| match start.is_null() {
            true => &[],
            // SAFETY: DLPack's arrays have a number for each dimension, and live as the tensor does.
            false => unsafe { slice::from_raw_parts(start, tensor.ndim.max(0) as usize) },
        };
        let (shape, strides) = (numbers(tensor.shape), numbers(tensor.strides));
        let dimension = |at: usize| {
            let compact = || shape[at + 1..].iter().fold(1, |all: i64, &n| all.saturating_mul(n));
            let stride = strides.get(at).copied().unwrap_or_else(compact);
            (shape[at].max(0) as u64, stride.saturating_mul(item_bytes as i64))
        };
        let dimensions = (0..shape.len()).map(dimension).collect();
        let address = tensor.data as u64 + tensor.byte_offset;
        Ok(Self { memory: Arc::new(memory), address, device, dimensions, item_bytes })
    }

    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.dimensions.iter().map(|&(extent, _)| extent).collect()
    }

    /// DLPack's code, bits and lanes.
    #[getter]
    fn dtype(&self) -> (u8, u8, u16) {
        let DLDataType { code, bits, lanes } = self.memory.tensor.dtype;
        (code.0, bits, lanes)
    }
}

impl Tensor {
    pub fn rank(&self) -> usize {
        self.dimensions.len()
    }

    pub fn as_indices(&self, padding: Option<i64>) -> Result<Indices> {
        let (address, bytes) = (self.address, self.item_bytes);
        let DLDataType { code, lanes, .. } = self.memory.tensor.dtype;
        if !matches!(
            (code, bytes, lanes),
            (DLDataTypeCode::INT | DLDataTypeCode::UINT, 1 | 2 | 4 | 8, 1)
        ) {
            return Err(usage("the indices are not integers"));
        }
        let (count, stride) = flatten(&self.dimensions, bytes as i64).ok_or_else(|| {
            usage(format!("the indices are {}", self.disorder()))
                .with_help("pass a contiguous copy")
        })?;
        Ok(Indices {
            address,
            count,
            stride,
            bytes: bytes as u32,
            signed: code == DLDataTypeCode::INT,
            padding,
        })
    }

    /// The array as an output, which on a GPU is filled on `stream`.
    pub fn output(&self, stream: usize) -> Result<Output> {
        if !self.memory.writable {
            return Err(usage("the output is read-only"));
        }
        self.input(stream)
    }

    /// The address and the bytes of the array, as an output that the CPU fills.
    pub fn host_bytes(&self) -> Result<(u64, u64)> {
        if !self.memory.writable || self.device.is_some() {
            return Err(usage("the output is not writable host memory"));
        }
        Ok((self.address, self.as_rows(0, "the output")?.1))
    }

    /// The array as an input, which on a GPU is read on `stream`.
    pub fn input(&self, stream: usize) -> Result<Input> {
        Ok(match call::gpu(self.device)? {
            Some(gpu) => Input::device(gpu, Stream(stream), self.address),
            None => Input::host(self.address),
        })
    }

    /// The array as rows that its first `outer` dimensions count: how many there are, the bytes of
    /// each, and the bytes from each to the next. An error calls it `what`.
    pub fn as_rows(&self, outer: usize, what: &str) -> Result<(u64, u64, u64)> {
        let (outer, inner) = self.dimensions.split_at(outer.min(self.dimensions.len()));
        let rows = || {
            let (items, step) = flatten(inner, self.item_bytes as i64)?;
            let bytes = items.checked_mul(self.item_bytes)?;
            if self.dimensions.iter().any(|&(extent, _)| extent == 0) {
                return Some((outer.iter().map(|&(extent, _)| extent).product(), bytes, bytes));
            }
            let (count, stride) = flatten(outer, bytes.try_into().ok()?)?;
            let stride = u64::try_from(stride).ok().filter(|&stride| stride >= bytes)?;
            (step == self.item_bytes as i64).then_some((count, bytes, stride))
        };
        rows().ok_or_else(|| {
            let help = match outer {
                [] => "it must be contiguous, in C's order",
                _ => "each row must be contiguous, and the rows evenly spaced and ascending",
            };
            usage(format!("{what} is {}", self.disorder())).with_help(help)
        })
    }

    /// What to call a layout that was refused.
    fn disorder(&self) -> &'static str {
        let reversed: Vec<_> = self.dimensions.iter().rev().copied().collect();
        let step = self.item_bytes as i64;
        let is_fortran = flatten(&reversed, step).is_some_and(|(_, stride)| stride == step);
        if is_fortran { "Fortran-ordered (transposed)" } else { "not contiguous" }
    }
}
