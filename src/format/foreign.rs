//! Formats that only their own libraries can describe, and those that have no plain rows.

use std::path::Path;

use crate::{Error, error};

/// A format whose tensors are plain bytes, at offsets that its own library can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// The zip archive that `torch.save` writes.
    Torch,
    /// llama.cpp's models.
    Gguf,
    /// Arrow's IPC files and streams.
    Arrow,
    /// HDF5, and so MATLAB's newer files.
    Hdf5,
}

impl Library {
    /// The error for such a file where its library cannot be asked.
    pub fn refusal(self, path: &Path) -> Error {
        let what = match self {
            Self::Torch => "a PyTorch archive, as torch.load reads",
            Self::Gguf => "a GGUF model",
            Self::Arrow => "an Arrow file",
            Self::Hdf5 => "an HDF5 file",
        };
        error!(Invalid, "{} is {what}", path.display()).with_help(
            "open it by its path from Python, where Table.open takes all of these formats",
        )
    }
}

#[derive(Clone, Copy)]
pub enum Foreign {
    Described(Library),
    Refused { what: &'static str, help: &'static str },
}

const UNPACK: &str = "decompress it first";
const USE_SAFETENSORS: &str = "use the model's safetensors files";
const CONVERT: &str =
    "load it once with its own library, and save it with numpy.save or nvm_gpu.numpy.save_file";

const fn refused(what: &'static str, help: &'static str) -> Foreign {
    Foreign::Refused { what, help }
}

const PICKLE: Foreign = refused(
    "a pickle, as an old torch.save writes",
    "load it once with torch.load or pickle, and save it with nvm_gpu.torch.save_file",
);
const FAISS: Foreign = refused("a Faiss index", CONVERT);

/// Each format's first bytes, which are long enough that raw rows hardly ever match.
const BY_MAGIC: &[(&[&[u8]], Foreign)] = &[
    (&[b"GGUF"], Foreign::Described(Library::Gguf)),
    (&[b"ARROW1"], Foreign::Described(Library::Arrow)),
    (&[b"\x89HDF\r\n", b"MATLAB 7"], Foreign::Described(Library::Hdf5)),
    (&[b"lmgg", b"fmgg", b"tjgg"], refused("a GGML model, from before GGUF", USE_SAFETENSORS)),
    (&[b"FEA1"], refused("a Feather file, from before Arrow's own format", CONVERT)),
    (&[b"\x28\xb5\x2f\xfd"], refused("compressed with zstd", UNPACK)),
    (&[b"\xfd7zXZ\0"], refused("compressed with xz", UNPACK)),
    (&[b"\x04\x22\x4d\x18"], refused("compressed with LZ4", UNPACK)),
    (
        &[b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07"],
        refused("a compressed 7z or RAR archive", "unpack it"),
    ),
    (&[b"PAR1", b"PARE"], refused("a Parquet file, whose columns are encoded", CONVERT)),
    (&[b"IxF2", b"IxFI", b"IxFl", b"IwFl", b"IwPQ", b"IHNf"], FAISS),
];

fn is_pickle(start: &[u8]) -> bool {
    match start {
        [0x80, 2 | 3, 0x8a, b'\n', b'l', 0xfc, ..]
        | [0x80, 2 | 3, b']' | b'}', b'q', 0 | 1, ..] => true,
        // A class, by the name of its module.
        [0x80, 2 | 3, b'c', rest @ ..] => {
            let length = rest
                .iter()
                .take_while(|it| it.is_ascii_alphanumeric() || b"_.".contains(it))
                .count();
            length >= 3 && rest.get(length) == Some(&b'\n')
        }
        [0x80, 4 | 5, 0x95, _, _, _, _, 0, 0, 0, 0, ..] | [0x80, 4 | 5, b']' | b'}', 0x94, ..] => {
            true
        }
        _ => false,
    }
}

/// The format of a file that starts so, if that shows one of these.
pub fn by_start(start: &[u8]) -> Option<Foreign> {
    let text = encoding_rs::UTF_8.decode(start).0.trim_start().to_ascii_lowercase();
    Some(match start {
        _ if text.starts_with("version https://git-lfs") => refused(
            "a Git LFS pointer, not the file that it stands for",
            "run `git lfs pull`, or download the file itself",
        ),
        _ if text.starts_with("<!doctype html") || text.starts_with("<html") => {
            refused("a web page, as a failed download leaves", "download the file again")
        }
        _ if is_pickle(start) => PICKLE,
        [0x1f, 0x8b, 8, 0..=0x1f, ..] => refused("compressed with gzip", UNPACK),
        [b'B', b'Z', b'h', b'1'..=b'9', rest @ ..] if rest.starts_with(b"1AY&SY") => {
            refused("compressed with bzip2", UNPACK)
        }
        _ if matches!(start.get(257..263), Some(b"ustar\0" | b"ustar ")) => {
            refused("a tar archive", "unpack it")
        }
        _ => BY_MAGIC.iter().find(|(magics, _)| magics.iter().any(|it| start.starts_with(it)))?.1,
    })
}

/// The format of a file of that name, if that shows one of these.
pub fn by_suffix(path: &Path) -> Option<Foreign> {
    Some(match path.extension()?.to_ascii_lowercase().to_str()? {
        "arrow" | "arrows" => Foreign::Described(Library::Arrow),
        "h5" | "hdf5" => Foreign::Described(Library::Hdf5),
        "pkl" | "pickle" => PICKLE,
        "fvecs" | "ivecs" | "bvecs" => refused(
            "an fvecs, ivecs or bvecs file, with a length before each vector",
            "cut those off, and save the vectors with numpy.save",
        ),
        "faiss" => FAISS,
        "onnx" => refused("an ONNX model", USE_SAFETENSORS),
        _ => return None,
    })
}

impl Foreign {
    /// The library that describes the file `path`, or why it cannot be read.
    pub fn library(self, path: &Path) -> Result<Library, Error> {
        match self {
            Self::Described(library) => Ok(library),
            Self::Refused { what, help } => {
                Err(error!(Invalid, "{} is {what}", path.display()).with_help(help))
            }
        }
    }
}
