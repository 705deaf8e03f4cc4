//! The types of a tensor's items.

use std::{fmt, str::FromStr};

use safetensors::Dtype;

use crate::{Error, Result, error};

/// The type of a tensor's items, by the name that NumPy and PyTorch share, as in `"bfloat16".parse()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DType {
    name: &'static str,
    size: u64,
    pub(super) safetensors: Option<Dtype>,
    /// The kind and size by which an `.npy` file names it, if it has such a name.
    pub(super) npy: Option<&'static str>,
}

const fn named(
    name: &'static str,
    size: u64,
    safetensors: Dtype,
    npy: Option<&'static str>,
) -> DType {
    DType { name, size, safetensors: Some(safetensors), npy }
}

const ALL: [DType; 21] = [
    DType::UINT8,
    named("uint16", 2, Dtype::U16, Some("u2")),
    named("uint32", 4, Dtype::U32, Some("u4")),
    named("uint64", 8, Dtype::U64, Some("u8")),
    named("int8", 1, Dtype::I8, Some("i1")),
    named("int16", 2, Dtype::I16, Some("i2")),
    named("int32", 4, Dtype::I32, Some("i4")),
    named("int64", 8, Dtype::I64, Some("i8")),
    named("bool", 1, Dtype::BOOL, Some("b1")),
    named("float16", 2, Dtype::F16, Some("f2")),
    named("float32", 4, Dtype::F32, Some("f4")),
    named("float64", 8, Dtype::F64, Some("f8")),
    DType::BFLOAT16,
    named("complex64", 8, Dtype::C64, Some("c8")),
    DType { name: "complex128", size: 16, safetensors: None, npy: Some("c16") },
    named("float8_e4m3fn", 1, Dtype::F8_E4M3, None),
    named("float8_e4m3fnuz", 1, Dtype::F8_E4M3FNUZ, None),
    named("float8_e5m2", 1, Dtype::F8_E5M2, None),
    named("float8_e5m2fnuz", 1, Dtype::F8_E5M2FNUZ, None),
    named("float8_e8m0fnu", 1, Dtype::F8_E8M0, None),
    // Two in a byte, as PyTorch has them.
    named("float4_e2m1fn_x2", 1, Dtype::F4, None),
];

impl DType {
    pub(super) const UINT8: Self = named("uint8", 1, Dtype::U8, Some("u1"));
    pub(super) const BFLOAT16: Self = named("bfloat16", 2, Dtype::BF16, None);
    /// Items of which a file gives only the size.
    pub(super) const UNNAMED_1: Self =
        Self { name: "1-byte items", size: 1, safetensors: None, npy: None };
    pub(super) const UNNAMED_2: Self =
        Self { name: "2-byte items", size: 2, safetensors: None, npy: None };

    /// Its name. An `.npy` file cannot name the 8-bit floats, which are then `1-byte items`.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The bytes in one item.
    pub fn size(self) -> u64 {
        self.size
    }

    pub(super) fn find(is_wanted: impl Fn(&Self) -> bool) -> Option<Self> {
        ALL.into_iter().find(is_wanted)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::find(|dtype| dtype.name == name).ok_or_else(|| error!(Usage, "{name:?} is no dtype"))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
