//! `nvm_gpu._native`, on which the Python package is built. `_native.pyi` has its signatures.

mod call;
mod checkpoint;
mod dlpack;
mod drive;
mod format;
mod libraries;
mod options;
mod queues;
mod table;
mod tensor;

use std::path::PathBuf;

use pyo3::prelude::*;

/// Says where pip's packages are, among which NVRTC may be.
#[pyfunction]
fn search_packages(directories: Vec<PathBuf>) {
    nvm_gpu::raw::search_packages(directories);
}

/// The bytes that text such as "8GiB" stands for.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    nvm_gpu::raw::parse_size(text).map_err(call::exception)
}

/// The bytes of host memory that this process could still take.
#[pyfunction]
fn available_memory() -> u64 {
    nvm_gpu::raw::available_memory()
}

/// Waits for this process's unchecked calls, and writes its arrays' dirty lines back.
#[pyfunction]
fn finish_all(py: Python<'_>) -> PyResult<()> {
    call::released(py, || {
        nvm_gpu::raw::finish_all();
        Ok(())
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(search_packages, module)?)?;
    module.add_function(wrap_pyfunction!(available_memory, module)?)?;
    module.add_function(wrap_pyfunction!(finish_all, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::load, module)?)?;
    module.add_function(wrap_pyfunction!(format::choose, module)?)?;
    module.add_function(wrap_pyfunction!(format::file_size, module)?)?;
    module.add_function(wrap_pyfunction!(format::has_header, module)?)?;
    module.add_function(wrap_pyfunction!(format::model_files, module)?)?;
    module.add_function(wrap_pyfunction!(format::npy_header, module)?)?;
    module.add_function(wrap_pyfunction!(format::read_header, module)?)?;
    module.add_function(wrap_pyfunction!(format::safetensors_header, module)?)?;
    module.add_function(wrap_pyfunction!(format::zip_members, module)?)?;
    module.add_class::<format::Contents>()?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<checkpoint::NewFile>()?;
    module.add_class::<options::Options>()?;
    module.add("HAS_SIMULATOR", cfg!(feature = "simulator"))?;
    module.add_class::<table::Table>()?;
    module.add_class::<queues::Array>()?;
    module.add_class::<drive::Drive>()?;
    module.add_class::<queues::Buffer>()?;
    module.add_class::<queues::Queues>()?;
    module.add_class::<tensor::Tensor>()
}
