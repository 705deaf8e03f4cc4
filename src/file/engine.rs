//! The ways to read a file.

use std::{fmt, str::FromStr};

use crate::{Error, Result, error};

/// How a file is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// Chosen for each command.
    #[default]
    Auto,
    /// Copies from a mapping. It never writes: writes go as with `Pread`.
    Mmap,
    /// io_uring with `O_DIRECT`.
    IoUring,
    /// Plain reads and writes on as many threads as there are commands.
    Pread,
}

impl Engine {
    pub(super) const ALL: [Self; 4] = [Self::Auto, Self::Mmap, Self::IoUring, Self::Pread];
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Mmap => "mmap",
            Self::IoUring => "io_uring",
            Self::Pread => "pread",
        })
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found =
            Self::ALL.into_iter().find(|engine| engine.to_string() == text.replace('-', "_"));
        found.ok_or_else(|| error!(Usage, "the engines are auto, mmap, io_uring and pread"))
    }
}

/// What reading a file adds to the page cache. What is there already is used in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageCache {
    /// All of a table or a range that fits in memory, once that is cheaper than more small reads. Of
    /// one that does not fit, what is read until half of the free memory is used, and then what is read
    /// again.
    #[default]
    Auto,
    /// All of what fits at its first use, and otherwise whatever is read.
    Fill,
    /// Nothing, where the file system allows that.
    Bypass,
}
