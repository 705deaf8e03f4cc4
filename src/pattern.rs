//! The test pattern: each little-endian 64-bit word holds its own byte offset plus one in its low
//! 48 bits, and a generation in its high 16.

/// Where an emulated drive's bytes are in the pattern, so that a stripe of new ones holds it as a
/// whole. By default each is at its own offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The offset of its first byte.
    pub first: u64,
    /// After each 2^`unit_shift` of its bytes,
    pub unit_shift: u32,
    /// this many are on other drives.
    pub gap: u64,
}

impl Origin {
    /// The offset in the pattern of the drive's byte `place`.
    #[inline]
    pub fn offset(&self, place: u64) -> u64 {
        (place >> self.unit_shift)
            .wrapping_mul(self.gap)
            .wrapping_add(place)
            .wrapping_add(self.first)
    }
}

/// The word at byte `offset` of a drive.
pub fn word(offset: u64, generation: u16) -> u64 {
    (offset.wrapping_add(1) & ((1 << 48) - 1)) | u64::from(generation) << 48
}

/// Fills `bytes` with the pattern that belongs at `offset`, a multiple of 8.
pub fn fill(bytes: &mut [u8], offset: u64, generation: u16) {
    let (words, rest) = bytes.as_chunks_mut::<8>();
    let mut at = offset;
    for chunk in words {
        *chunk = word(at, generation).to_le_bytes();
        at += 8;
    }
    let length = rest.len();
    rest.copy_from_slice(&word(at, generation).to_le_bytes()[..length]);
}

/// The generation of `bytes`, if they are the pattern that belongs at `offset`, a multiple of 8.
pub fn generation_of(bytes: &[u8], offset: u64) -> Option<u16> {
    let (words, rest) = bytes.as_chunks::<8>();
    let generation = words.first().map_or(0, |first| (u64::from_le_bytes(*first) >> 48) as u16);
    let mut at = offset;
    let mut difference = 0;
    for chunk in words {
        difference |= u64::from_le_bytes(*chunk) ^ word(at, generation);
        at += 8;
    }
    // A last partial word that stands alone has no generation to agree with.
    let known = if words.is_empty() { rest.len().min(6) } else { rest.len() };
    let rest_matches = word(at, generation).to_le_bytes()[..known] == rest[..known];
    (difference == 0 && rest_matches).then_some(generation)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_follow_the_documented_format() {
        let mut bytes = [0; 16];
        fill(&mut bytes, 0x1_0000_0200, 0xabcd);
        assert_eq!(bytes, [1, 2, 0, 0, 1, 0, 0xcd, 0xab, 9, 2, 0, 0, 1, 0, 0xcd, 0xab]);
    }

    #[test]
    fn any_changed_byte_or_offset_is_noticed() {
        let mut bytes = [0; 45];
        fill(&mut bytes, 512, 7);
        assert_eq!(generation_of(&bytes, 512), Some(7));
        assert_eq!(generation_of(&bytes, 1024), None);
        for at in 0..bytes.len() {
            let mut changed = bytes;
            changed[at] ^= 0x10;
            assert_eq!(generation_of(&changed, 512), None, "byte {at}");
        }
    }
}
