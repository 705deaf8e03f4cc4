//! Noticing that a file was saved again in another layout.

use std::{ops::Range, sync::OnceLock};

use sha2::{Digest, Sha256};

use crate::{Result, error};

/// How much of a header is in memory at a time.
const STEP_BYTES: u64 = 1 << 20;

/// The bytes that describe a table's rows, and their hash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    bytes: Range<u64>,
    sha256: OnceLock<[u8; 32]>,
}

impl Header {
    /// Without the hash of what the caller parsed, the first `check` takes the header as it finds it.
    pub fn new(bytes: Range<u64>, sha256: Option<[u8; 32]>) -> Self {
        Self { bytes, sha256: sha256.map(OnceLock::from).unwrap_or_default() }
    }

    /// The header whose bytes were `parsed`, from byte `start` of its file.
    pub fn of(start: u64, parsed: &[u8]) -> Self {
        Self::new(start..start + parsed.len() as u64, Some(Sha256::digest(parsed).into()))
    }

    /// The hash of its bytes, once that is known.
    pub fn sha256(&self) -> Option<[u8; 32]> {
        self.sha256.get().copied()
    }

    /// Where the header is.
    pub fn bytes(&self) -> &Range<u64> {
        &self.bytes
    }

    /// An error if the file `name` has another header now. `read` fills a slice from an offset.
    pub fn check(&self, name: &str, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<()> {
        let (mut hasher, mut part) = (Sha256::new(), Vec::new());
        for offset in self.bytes.clone().step_by(STEP_BYTES as usize) {
            part.resize((self.bytes.end - offset).min(STEP_BYTES) as usize, 0);
            read(offset, &mut part)?;
            hasher.update(&part);
        }
        let found = hasher.finalize().into();
        if *self.sha256.get_or_init(|| found) == found {
            return Ok(());
        }
        Err(error!(Invalid, "{name} has been saved again, with another header")
            .with_help("open it again"))
    }
}
