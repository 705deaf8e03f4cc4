//! What was asked for and what was allocated are different types, so padding cannot be copied by
//! mistake.

use std::fmt;

use crate::{Result, error, units::Bytes};

/// A number of bytes that mean something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Length(pub u64);

/// The size of an allocation: whole pages, at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capacity(u64);

impl Length {
    /// The product of `factors`, which an error calls `what`.
    pub fn product(what: &str, factors: &[u64]) -> Result<Self> {
        factors.iter().try_fold(1u64, |all, &factor| all.checked_mul(factor)).map(Self).ok_or_else(
            || {
                let factors: Vec<_> = factors.iter().map(u64::to_string).collect();
                error!(Usage, "{what} ({}) overflows 64 bits", factors.join(" x "))
            },
        )
    }

    /// Rounds up to whole pages. The result leaves room to align it, and fits an `isize`.
    pub fn padded(self, page: u64) -> Result<Capacity> {
        match self.0.max(1).checked_next_multiple_of(page) {
            Some(bytes) if bytes <= 1 << 62 => Ok(Capacity(bytes)),
            _ => Err(error!(OutOfMemory, "{self} is more than any machine's memory")),
        }
    }
}

impl Capacity {
    /// The size in bytes.
    pub fn bytes(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Bytes(self.0).fmt(f)
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Bytes(self.0).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_are_wide_and_checked() {
        assert_eq!(Length::product("x", &[1 << 20, 1 << 20]).unwrap(), Length(1 << 40));
        let error = Length::product("the buffer", &[1 << 32, 1 << 32]).unwrap_err();
        assert_eq!(error.message(), "the buffer (4294967296 x 4294967296) overflows 64 bits");
    }

    #[test]
    fn padding_is_never_empty_and_never_wraps() {
        assert_eq!(Length(0).padded(4096).unwrap().bytes(), 4096);
        assert_eq!(Length(65537).padded(65536).unwrap().bytes(), 131072);
        assert!(Length(u64::MAX).padded(4096).is_err());
    }
}
