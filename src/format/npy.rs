//! NumPy's `.npy` files.

use std::sync::Arc;

use ndarray_npy::npy::header;

use super::{DType, TensorInfo, source::Source};
use crate::{Result, error, file::Header};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The limit that NumPy sets itself.
const LONGEST_HEADER: u64 = 10_000;
/// The header of a plain array has two brackets. The parser's time grows quickly with their nesting.
const MOST_BRACKETS: usize = 8;
/// NumPy 1 has no array of more dimensions.
const MOST_DIMENSIONS: usize = 32;
/// A new file's header takes this much, so that rows of whole blocks share none.
const NEW_HEADER_BYTES: usize = 4096;

/// The dtype that a header calls `descriptor`. It has no names for the types of ml_dtypes, which it saves as
/// raw bytes with a byte order.
fn dtype_of(descriptor: &str, place: &str) -> Result<DType> {
    let (order, kind) = descriptor.split_at_checked(1).unwrap_or_default();
    match (order, kind, DType::find(|it| it.npy == Some(kind))) {
        ("<", "V2", _) => Ok(DType::BFLOAT16),
        ("|", "V2", _) => Ok(DType::UNNAMED_2),
        ("<" | "|", "V1" | "f1", _) => Ok(DType::UNNAMED_1),
        (">", _, Some(dtype)) if dtype.size() > 1 => {
            Err(error!(Invalid, "{place} is big-endian ({descriptor})")
                .with_help("convert it with array.astype(array.dtype.newbyteorder('<'))"))
        }
        ("<" | ">" | "|" | "=", _, Some(dtype)) => Ok(dtype),
        _ => Err(error!(
            Invalid,
            "{place} has the dtype {descriptor:.80}; only plain numbers are supported"
        )),
    }
}

/// The header's bytes, and where its text starts among them.
fn read(source: &Source, offset: u64) -> Result<(Vec<u8>, usize)> {
    let (name, start) = (source.name(), source.header(offset, 8)?);
    let width = match start[MAGIC.len()..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        _ => {
            return Err(error!(
                Invalid,
                "{name} has the unknown .npy version {}.{}", start[6], start[7]
            ));
        }
    };
    let mut length = [0; 8];
    length[..width].copy_from_slice(&source.header(offset + 8, width as u64)?);
    let length = u64::from_le_bytes(length);
    if length > LONGEST_HEADER {
        return Err(error!(Invalid, "{name} has a damaged .npy header: it claims {length} bytes"));
    }
    Ok((source.header(offset, 8 + width as u64 + length)?, 8 + width))
}

/// The array of the `.npy` file that starts at `offset`, under `name`.
pub fn array(source: &Source, offset: u64, name: String) -> Result<TensorInfo> {
    let (mut bytes, text) = read(source, offset)?;
    let (header, place) =
        (Arc::new(Header::of(offset, &bytes)), format!("the array in {}", source.name()));
    if bytes[text..].iter().filter(|byte| b"([{".contains(byte)).count() > MOST_BRACKETS {
        return Err(error!(Invalid, "{place} has fields; only plain numbers are supported"));
    }
    // Python 2 wrote an L after each extent, and other writers leave out the last newline.
    for at in text + 1..bytes.len() {
        if bytes[at] == b'L' && bytes[at - 1].is_ascii_digit() {
            bytes[at] = b' ';
        }
    }
    if let Some(last) = bytes.last_mut().filter(|last| **last == b' ') {
        *last = b'\n';
    }
    let parsed = header::Header::from_reader(&mut &bytes[..]).map_err(|cause| {
        let cause = cause.to_string();
        error!(
            Invalid,
            "{} has a damaged .npy header: {:.200}",
            source.name(),
            cause.lines().next().unwrap_or("")
        )
    })?;
    if parsed.layout.is_fortran() && parsed.shape.iter().filter(|&&extent| extent > 1).count() > 1 {
        return Err(error!(Invalid, "{place} is Fortran-ordered, so its rows are not contiguous")
            .with_help("save numpy.ascontiguousarray(array) instead"));
    }
    let descriptor = &parsed.type_descriptor;
    let dtype = dtype_of(
        &descriptor.as_string().cloned().unwrap_or_else(|| descriptor.to_string()),
        &place,
    )?;
    let shape = parsed.shape.iter().map(|&extent| extent as u64).collect();
    TensorInfo::checked(source, &header, name, dtype, shape, header.bytes().end, None)
}

/// The header of a new `.npy` file.
pub fn header_for(dtype: DType, shape: &[u64]) -> Result<Vec<u8>> {
    let mut extents = shape.iter().filter(|&&extent| extent > 0);
    let bytes = extents.try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent));
    if bytes.is_none_or(|bytes| bytes >= 1 << 63) || shape.len() > MOST_DIMENSIONS {
        return Err(error!(Usage, "NumPy has no array of the shape {shape:?}"));
    }
    let descriptor = match dtype.npy {
        Some(kind) if dtype.size() == 1 => format!("|{kind}"),
        Some(kind) => format!("<{kind}"),
        None => format!("<V{}", dtype.size()),
    };
    let extents = String::from_iter(shape.iter().map(|extent| format!("{extent},")));
    let text = format!("{{'descr': '{descriptor}', 'fortran_order': False, 'shape': ({extents})}}");
    let length = NEW_HEADER_BYTES - MAGIC.len() - 4;
    let padded = format!("{text:0$}\n", length - 1);
    Ok([MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat())
}
