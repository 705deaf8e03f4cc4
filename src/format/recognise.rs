//! Telling a file's format from its first bytes, or else from its name.

use std::sync::Arc;

use super::{
    Contents, DType, Library,
    foreign::{self, Foreign},
    npy, npz, safetensors,
    source::Source,
    vectors,
};
use crate::{Result, error};

enum Format {
    Safetensors,
    Npy,
    Zip,
    Vectors(DType),
    Foreign(Foreign),
}

/// What is at the start of a source.
#[derive(Clone)]
pub enum Found {
    /// A header that we have read.
    Contents(Arc<Contents>),
    /// A header that this library must read.
    Library(Library),
    /// No header that we know.
    Nothing,
}

/// Unless it must be so `surely`, a file that may be a damaged one of a format counts as that.
fn recognise(source: &Source, surely: bool) -> Result<Option<Format>> {
    let start = source.some(source.start, 512)?;
    let has_name = source.start == 0 && !start.is_empty();
    // Its first bytes are a length, which may happen to be another format's magic.
    Ok(if safetensors::is_start(&start, true) {
        Some(Format::Safetensors)
    } else if start.starts_with(npy::MAGIC) || !surely && npy::MAGIC.starts_with(&start) {
        Some(Format::Npy)
    } else if start.starts_with(b"PK\x03\x04") || start.starts_with(b"PK\x05\x06") {
        Some(Format::Zip)
    } else if let Some(foreign) = foreign::by_start(&start) {
        Some(Format::Foreign(foreign))
    } else if let Some(dtype) = vectors::dtype_by_suffix(&source.path).filter(|_| has_name) {
        Some(Format::Vectors(dtype))
    } else if !surely && safetensors::is_start(&start, false) {
        Some(Format::Safetensors)
    } else {
        foreign::by_suffix(&source.path).filter(|_| has_name).map(Format::Foreign)
    })
}

/// Whether `source` starts as a file of any format that we know.
pub fn has_header(source: &Source) -> Result<bool> {
    Ok(recognise(source, true)?.is_some())
}

/// Reads the header at the start of `source`.
pub fn read_header(source: &Source) -> Result<Found> {
    if source.size == 0 {
        return Err(error!(Invalid, "{} is empty, and so has no header", source.name()));
    }
    source.require(u128::from(source.start) + 1, "the first byte")?;
    let contents = match recognise(source, false)? {
        None => return Ok(Found::Nothing),
        Some(Format::Foreign(foreign)) => return foreign.library(&source.path).map(Found::Library),
        Some(Format::Safetensors) => return safetensors::contents(source).map(Found::Contents),
        Some(Format::Npy) => Contents::of_one(npy::array(source, source.start, String::new())?),
        Some(Format::Vectors(dtype)) => Contents::of_one(vectors::array(source, dtype)?),
        Some(Format::Zip) => {
            let members = npz::zip_members(source)?;
            if members.iter().any(|member| member.name.ends_with(".pkl")) {
                return Ok(Found::Library(Library::Torch));
            }
            npz::contents(source, &members)?
        }
    };
    Ok(Found::Contents(Arc::new(contents)))
}

/// Asks a format's own library for the contents of a file.
pub type AskLibrary<'a> = &'a dyn Fn(Library, &Source) -> Result<Contents>;

impl Found {
    /// The contents of `source`, in which this was found.
    pub fn contents(self, source: &Source, ask: AskLibrary) -> Result<Arc<Contents>> {
        match self {
            Self::Contents(contents) => Ok(contents),
            Self::Library(library) => ask(library, source).map(Arc::new),
            Self::Nothing => {
                let (name, start) = (source.name(), source.start);
                Err(error!(Invalid, "{name} has no .npy or safetensors header at byte {start}"))
            }
        }
    }
}
