//! What a header says: each tensor's type, shape and place.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    path::Path,
    sync::Arc,
};

use super::{DType, source::Source};
use crate::{Error, Result, error, file::Header};

/// The most names that an error lists.
const LISTED_NAMES: usize = 10;

/// One tensor of a file. Its items are little-endian, and in C's order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The one array of an `.npy` file has an empty name.
    pub name: String,
    /// The type of its items.
    pub dtype: DType,
    /// Its extents. Where a byte holds several items, the last extent counts bytes.
    pub shape: Vec<u64>,
    /// The file or drive that has it.
    pub file: Arc<Path>,
    /// The byte of that file at which it starts.
    pub offset: u64,
    /// Its bytes.
    pub length: u64,
    /// The bytes of its file that describe it.
    #[doc(hidden)]
    pub header: Arc<Header>,
    /// The bytes from one item to the next in each dimension, if another library has found them not in C's order.
    #[doc(hidden)]
    pub strides: Option<Vec<u64>>,
}

impl TensorInfo {
    /// The description of a tensor, if `source` has all of its bytes.
    #[doc(hidden)]
    pub fn checked(
        source: &Source,
        header: &Arc<Header>,
        name: String,
        dtype: DType,
        shape: Vec<u64>,
        offset: u64,
        strides: Option<Vec<u64>>,
    ) -> Result<Self> {
        // Array libraries refuse such a shape even if it has no items.
        let mut extents = shape.iter().filter(|&&extent| extent > 0);
        let product = extents.try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent));
        let Some(product) = product.filter(|&bytes| bytes < 1 << 63) else {
            return Err(error!(
                Invalid,
                "{} is damaged: no array has the shape {shape:?}",
                source.name()
            ));
        };
        let length = if shape.contains(&0) { 0 } else { product };
        let (file, header) = (source.path.clone(), header.clone());
        let tensor = Self { name, dtype, shape, file, offset, length, header, strides };
        source.require(
            tensor.end().into(),
            format_args!("a {dtype} tensor of shape {:?}", tensor.shape),
        )?;
        Ok(tensor)
    }

    /// The byte of its file after its last item.
    pub(crate) fn end(&self) -> u64 {
        let Some(strides) = self.strides.as_ref().filter(|_| self.length > 0) else {
            return self.offset.saturating_add(self.length);
        };
        let reaches = self
            .shape
            .iter()
            .zip(strides)
            .map(|(extent, stride)| (extent - 1).saturating_mul(*stride));
        reaches.chain([self.dtype.size()]).fold(self.offset, u64::saturating_add)
    }
}

/// The tensors of a file or a model. One that cannot be read has an error, and hides no other.
#[derive(Debug, Default)]
pub struct Contents {
    /// In the order of their bytes.
    tensors: Vec<(String, Result<TensorInfo>)>,
    positions: HashMap<String, usize>,
    /// Only safetensors files have any.
    pub metadata: Option<BTreeMap<String, String>>,
}

impl Contents {
    /// Adds a tensor, in the place of any that has its name.
    pub fn insert(&mut self, name: String, tensor: Result<TensorInfo>) {
        let position = *self.positions.entry(name.clone()).or_insert(self.tensors.len());
        if position == self.tensors.len() {
            self.tensors.push((name, tensor));
        } else {
            self.tensors[position].1 = tensor;
        }
    }

    /// Those of a file with one array.
    pub(super) fn of_one(tensor: TensorInfo) -> Self {
        let mut contents = Self::default();
        contents.insert(String::new(), Ok(tensor));
        contents
    }

    /// Each name, with its tensor.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Result<TensorInfo>)> + Clone {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The names, in order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.iter().map(|(name, _)| name)
    }

    /// Whether a tensor has this name.
    pub fn has(&self, name: &str) -> bool {
        self.positions.contains_key(name)
    }

    /// The tensor `name`. An error says that `place` lacks it.
    pub fn get(&self, place: &Path, name: &str) -> Result<&TensorInfo> {
        match self.positions.get(name) {
            Some(&position) => self.tensors[position].1.as_ref().map_err(Clone::clone),
            None => Err(no_such_tensor(place, Some(name), self.names())),
        }
    }
}

/// The one of `names` that `wanted` means. With none, that is the only one.
pub fn choose<'a>(
    place: &Path,
    wanted: Option<&str>,
    mut names: impl ExactSizeIterator<Item = &'a str> + Clone,
) -> Result<&'a str> {
    let found = match wanted {
        Some(wanted) => names.clone().find(|&name| name == wanted),
        None if names.len() == 1 => return Ok(names.next().expect("there is one")),
        None => None,
    };
    found.ok_or_else(|| no_such_tensor(place, wanted, names))
}

/// The error for a name that is none of `names`, or for no name.
pub fn no_such_tensor<'a>(
    place: &Path,
    wanted: Option<&str>,
    mut names: impl ExactSizeIterator<Item = &'a str> + Clone,
) -> Error {
    let (place, count) = (place.display(), names.len());
    let mut listed = Vec::from_iter(names.clone().take(LISTED_NAMES)).join(", ");
    if count > LISTED_NAMES {
        let _ = write!(listed, ", and {} more", count - LISTED_NAMES);
    }
    let Some(wanted) = wanted else {
        return error!(Invalid, "{place} needs name= to choose a tensor; it has {count}: {listed}");
    };
    if count == 1 && listed.is_empty() {
        return error!(Invalid, "{place} has one array, with no name")
            .with_help("leave the name out");
    }
    let error = error!(Invalid, "{place} has no tensor {wanted:?}; it has {count}: {listed}");
    let has_prefix =
        |long: &str, short: &str| long.strip_suffix(short).is_some_and(|it| it.ends_with('.'));
    match names.find(|name| has_prefix(name, wanted) || has_prefix(wanted, name)) {
        Some(like) => error.with_help(format!("it has {like:?}, which differs by a prefix")),
        None => error,
    }
}
