//! The vectors of the big-ann benchmarks and DiskANN: two 32-bit extents, and then the rows.

use std::{path::Path, sync::Arc};

use super::{DType, TensorInfo, source::Source};
use crate::{Result, error, file::Header};

/// The dtype that the suffix of `path` stands for.
pub fn dtype_by_suffix(path: &Path) -> Option<DType> {
    let name = match path.extension()?.to_ascii_lowercase().to_str()? {
        "fbin" => "float32",
        "f16bin" => "float16",
        "u8bin" => "uint8",
        "i8bin" => "int8",
        "ibin" => "int32",
        _ => return None,
    };
    name.parse().ok()
}

pub fn array(source: &Source, dtype: DType) -> Result<TensorInfo> {
    let bytes = source.header(0, 8)?;
    let shape =
        bytes.as_chunks().0.iter().map(|&extent| u32::from_le_bytes(extent).into()).collect();
    let array = TensorInfo::checked(
        source,
        &Arc::new(Header::of(0, &bytes)),
        String::new(),
        dtype,
        shape,
        8,
        None,
    )?;
    // An .ibin file of neighbours may have their distances after them.
    if ![array.length, 2 * array.length].contains(&(source.size - 8)) {
        let (name, size, shape) = (source.name(), source.size, &array.shape);
        return Err(error!(
            Invalid,
            "{name} has {size} bytes, but its header says {dtype} {shape:?}"
        )
        .with_help("if it has no header, pass dtype=, shape= and offset=0"));
    }
    Ok(array)
}
