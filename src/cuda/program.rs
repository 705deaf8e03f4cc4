//! Our own kernels, which are embedded as source and compiled when they are first used.

use include_dir::{Dir, include_dir};

static INCLUDE: Dir = include_dir!("$CARGO_MANIFEST_DIR/include");

/// The library's headers, each with the name that `#include` uses.
pub fn headers() -> Vec<(&'static str, &'static str)> {
    let (mut headers, mut folders) = (Vec::new(), vec![&INCLUDE]);
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs());
        headers.extend(
            folder.files().filter_map(|file| file.path().to_str().zip(file.contents_utf8())),
        );
    }
    headers
}

/// A source file with one kernel. The `program!` macro makes one.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The name given to `NVM_KERNEL`.
    pub entry: &'static str,
    /// The source.
    pub source: &'static str,
    /// What it includes besides [`headers`].
    pub headers: &'static [(&'static str, &'static str)],
}

/// Makes a [`Program`] from a kernel's name, and the directory, source and headers that define it.
/// For the CPU simulator to run it, a build script must also compile the source.
#[cfg_attr(feature = "internals", macro_export, doc(hidden))]
macro_rules! program {
    ($entry:ident, $directory:literal, $source:literal, [$($header:literal),*]) => {
        Program {
            entry: stringify!($entry),
            source: include_str!(concat!($directory, $source)),
            headers: &[$(($header, include_str!(concat!($directory, $header)))),*],
        }
    };
}

#[cfg(not(feature = "internals"))]
pub(crate) use program;
