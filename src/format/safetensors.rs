//! The header of a safetensors file: reading one, and making one.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    path::Path,
    sync::Arc,
};

use safetensors::tensor::Metadata;
use serde::{Serialize, Serializer};

use super::{Contents, DType, TensorInfo, source::Source};
use crate::{Result, error, file::Header};

/// The limit that safetensors sets itself.
const LONGEST_HEADER: u64 = 100_000_000;
/// A thread keeps the last header that it has parsed, if that is no longer than this.
const LONGEST_KEPT: u64 = 16 << 20;
const METADATA: &str = "__metadata__";
/// A header is padded to a multiple of the largest item.
const ALIGNMENT: usize = 8;

/// All that a file's contents depend on.
#[derive(PartialEq)]
struct Key {
    path: Arc<Path>,
    size: u64,
    is_whole: bool,
    header: Arc<Header>,
}

thread_local! {
    /// A program may open each tensor of a file as a table of its own.
    static LATEST: RefCell<Option<(Key, Arc<Contents>)>> = const { RefCell::new(None) };
}

/// Whether a file that starts so `surely` is one, or else may be a damaged one. White space may come before
/// its JSON.
pub fn is_start(start: &[u8], surely: bool) -> bool {
    let Some((length, rest)) = start.split_first_chunk() else { return false };
    let length = u64::from_le_bytes(*length);
    let text = &rest[..length.min(rest.len() as u64) as usize];
    let opening =
        Vec::from_iter(text.iter().copied().filter(|it| !it.is_ascii_whitespace()).take(2));
    match &opening[..] {
        _ if length > LONGEST_HEADER => length < 1 << 40 && opening == b"{\"",
        [] => text.len() >= 64,
        b"{\"" | b"{}" => true,
        [first, ..] => !surely && *first == b'{',
    }
}

/// The type and shape by which an array library holds a tensor. Packed items count as their bytes.
fn held_as(tensor: &safetensors::tensor::TensorInfo) -> (DType, Vec<u64>) {
    let dtype = DType::find(|it| it.safetensors == Some(tensor.dtype)).unwrap_or(DType::UINT8);
    let mut shape = Vec::from_iter(tensor.shape.iter().map(|&extent| extent as u64));
    let bits = tensor.dtype.bitsize() as u128;
    if bits < 8 {
        match shape.last_mut() {
            Some(last) if (u128::from(*last) * bits).is_multiple_of(8) => {
                *last = (u128::from(*last) * bits / 8) as u64
            }
            _ => shape = vec![(tensor.data_offsets.1 - tensor.data_offsets.0) as u64],
        }
    }
    (dtype, shape)
}

fn parse(source: &Source, text: &[u8], header: &Arc<Header>) -> Result<Contents> {
    let (name, data_start) = (source.name(), header.bytes().end);
    let parsed: Metadata = serde_json::from_slice(text).map_err(|cause| {
        error!(Invalid, "{name} has a damaged safetensors header: {:.300}", cause.to_string())
    })?;
    let end = u128::from(data_start) + parsed.data_len() as u128;
    source.require(end, "its last tensor")?;
    if source.is_whole && end < source.size.into() {
        let size = source.size;
        return Err(error!(
            Invalid,
            "{name} is too long: its last tensor ends at byte {end}, but it has {size}"
        )
        .with_help("download it again; one that has restarted may have been appended to"));
    }
    let mut contents = Contents::default();
    contents.metadata = parsed.metadata().clone().map(BTreeMap::from_iter);
    for name in parsed.offset_keys() {
        let tensor = parsed.info(&name).expect("the name is the header's own");
        let ((dtype, shape), offset) = (held_as(tensor), data_start + tensor.data_offsets.0 as u64);
        contents.insert(
            name.clone(),
            TensorInfo::checked(source, header, name, dtype, shape, offset, None),
        );
    }
    Ok(contents)
}

pub fn contents(source: &Source) -> Result<Arc<Contents>> {
    let length = source.header(source.start, 8)?.try_into().expect("it has 8 bytes");
    let length = u64::from_le_bytes(length);
    if length > LONGEST_HEADER {
        return Err(error!(
            Invalid,
            "{} has a safetensors header of {length} bytes, and the format's limit is {LONGEST_HEADER}",
            source.name()
        ));
    }
    let bytes = source.header(source.start, 8 + length)?;
    let header = Arc::new(Header::of(source.start, &bytes));
    let key =
        Key { path: source.path.clone(), size: source.size, is_whole: source.is_whole, header };
    let contents = match LATEST.try_with(RefCell::take).ok().flatten() {
        Some((known, contents)) if known == key => contents,
        _ => Arc::new(parse(source, &bytes[8..], &key.header)?),
    };
    if length <= LONGEST_KEPT {
        let _ = LATEST.try_with(|latest| latest.replace(Some((key, contents.clone()))));
    }
    Ok(contents)
}

/// A tensor that is to be saved.
#[derive(Clone, Copy, Debug)]
pub struct NewTensor<'a> {
    /// Its name.
    pub name: &'a str,
    /// The type of its items.
    pub dtype: DType,
    /// Its extents.
    pub shape: &'a [u64],
}

impl NewTensor<'_> {
    /// Its bytes.
    pub fn length(&self) -> Result<u64> {
        let length =
            self.shape.iter().try_fold(self.dtype.size(), |bytes, &it| bytes.checked_mul(it));
        length.ok_or_else(|| error!(Usage, "no array has the shape {:?}", self.shape))
    }

    /// An error unless it has just `bytes`.
    pub fn check_length(&self, bytes: u64) -> Result<()> {
        match self.length()? {
            length if length == bytes => Ok(()),
            length => {
                Err(error!(Invalid, "{:?} has {length} bytes, and its data {bytes}", self.name))
            }
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Metadata(&'a BTreeMap<String, String>),
    Tensor(safetensors::tensor::TensorInfo),
}

/// The header of a file of `tensors`, and the order in which they must follow it.
///
/// The file is the one that safetensors would write, except that the metadata's keys are sorted.
pub fn header_for(
    tensors: &[NewTensor],
    metadata: Option<&BTreeMap<String, String>>,
) -> Result<(Vec<u8>, Vec<usize>)> {
    let mut order = Vec::from_iter(0..tensors.len());
    // Large items come first, so that every tensor is aligned with no gap, which the format forbids.
    order.sort_by_key(|&number| (Reverse(tensors[number].dtype.safetensors), tensors[number].name));
    let mut entries = Vec::from_iter(metadata.map(|it| (METADATA, Entry::Metadata(it))));
    let (mut names, mut start) = (HashSet::from([METADATA]), 0usize);
    for tensor @ &NewTensor { name, dtype, shape } in order.iter().map(|&number| &tensors[number]) {
        let Some(kind) = dtype.safetensors else {
            return Err(error!(Usage, "{name:?} is {dtype}, which safetensors lacks"));
        };
        let mut shape = Vec::from_iter(shape.iter().map(|&extent| extent as usize));
        if kind.bitsize() < 8 {
            let bytes = shape.pop().unwrap_or(1);
            shape.push(bytes.saturating_mul(8 / kind.bitsize()));
        }
        let end = start.checked_add(tensor.length()? as usize);
        let end = end.ok_or_else(|| error!(Usage, "the tensors are too large for a file"))?;
        let entry =
            safetensors::tensor::TensorInfo { dtype: kind, shape, data_offsets: (start, end) };
        if !names.insert(name) {
            return Err(error!(Usage, "a tensor cannot be called {name}: that name is taken"));
        }
        entries.push((name, Entry::Tensor(entry)));
        start = end;
    }
    let mut text = Vec::new();
    serde_json::Serializer::new(&mut text).collect_map(entries).expect("the keys are strings");
    text.resize(text.len().next_multiple_of(ALIGNMENT), b' ');
    if text.len() as u64 > LONGEST_HEADER {
        return Err(error!(
            Usage,
            "the header would have {} bytes, over {LONGEST_HEADER}",
            text.len()
        ));
    }
    Ok(([&(text.len() as u64).to_le_bytes()[..], &text].concat(), order))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file_of(name: &str) -> Vec<u8> {
        let tensor = NewTensor { name, dtype: DType::UINT8, shape: &[3] };
        [header_for(&[tensor], None).unwrap().0, vec![1, 2, 3]].concat()
    }

    #[test]
    fn a_header_is_parsed_once_for_each_version() {
        let read = |bytes: &[u8]| contents(&Source::memory("file", bytes)).unwrap();
        let first = read(&file_of("a"));
        assert!(Arc::ptr_eq(&first, &read(&file_of("a"))));
        assert_eq!(Vec::from_iter(read(&file_of("b")).names()), ["b"]);
        assert_eq!(Arc::strong_count(&first), 1, "the thread keeps only the last header");
    }
}
