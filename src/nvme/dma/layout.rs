//! The allocator that carves a region into aligned parts.

use super::Length;
use crate::{Result, error};

/// A part of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Where it starts.
    pub offset: u64,
    /// How long it is.
    pub length: Length,
}

/// The parts of a region that is yet to be allocated. Alignment counts from the region's start.
#[derive(Debug, Default)]
pub struct Layout {
    end: u64,
}

impl Layout {
    /// Adds `count` items of `stride` bytes, the first at a multiple of `alignment`.
    pub fn carve(&mut self, count: u64, stride: u64, alignment: u64) -> Result<Span> {
        let length = Length::product("a region's size", &[count, stride])?;
        let offset = self.end.checked_next_multiple_of(alignment);
        let end = offset.and_then(|offset| offset.checked_add(length.0));
        self.end = end.ok_or_else(|| error!(Usage, "a region's size overflows 64 bits"))?;
        Ok(Span { offset: self.end - length.0, length })
    }

    /// Adds an array of `T`, on cache lines of its own.
    pub fn array<T>(&mut self, count: u64) -> Result<Span> {
        self.carve(count, size_of::<T>() as u64, 128)
    }

    /// The length that holds every part.
    pub fn length(&self) -> Length {
        Length(self.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_has_its_own_alignment() {
        let mut layout = Layout::default();
        assert_eq!(layout.carve(3, 1, 1).unwrap().offset, 0);
        assert_eq!(layout.array::<u64>(2).unwrap(), Span { offset: 128, length: Length(16) });
        assert_eq!(layout.carve(1, 10, 4096).unwrap().offset, 4096);
        assert_eq!(layout.length(), Length(4106));
        assert!(layout.carve(1, u64::MAX - 4096, 1).is_err());
    }
}
