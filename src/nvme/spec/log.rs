//! The health and error logs.

use super::Status;

/// The id of the error log.
pub const ERRORS: u8 = 1;
/// The size of one of its entries.
pub const ERROR_BYTES: usize = 64;
/// The id of the SMART log.
pub const HEALTH: u8 = 2;
/// Its size.
pub const HEALTH_BYTES: usize = 512;

/// The little-endian number in `bytes` bytes at `offset`. What is past the end counts as zeros.
pub fn number(page: &[u8], offset: usize, bytes: usize) -> u128 {
    let field = page.iter().skip(offset).take(bytes);
    field.rev().fold(0, |value, &byte| value << 8 | u128::from(byte))
}

/// What the SMART log says of heat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// The composite temperature, if the drive has a sensor.
    pub celsius: Option<i32>,
    /// How often it has slowed down to cool, lightly or heavily.
    pub throttle_count: u64,
    /// For how long in all.
    pub throttle_seconds: u64,
}

impl Health {
    /// Decodes the log.
    pub fn decode(page: &[u8]) -> Self {
        let both = |offset| (number(page, offset, 4) + number(page, offset + 4, 4)) as u64;
        let kelvin = number(page, 1, 2) as i32;
        Self {
            celsius: (kelvin > 0).then_some(kelvin - 273),
            throttle_count: both(216),
            throttle_seconds: both(224),
        }
    }
}

/// One entry of the error log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoggedError {
    /// The error's number in the drive's life.
    pub count: u64,
    /// The submission queue. 0xffff if no command was at fault.
    pub queue: u16,
    /// The command's id.
    pub id: u16,
    /// What it completed with.
    pub status: Status,
    /// The first block that failed.
    pub block: u64,
    /// Its namespace.
    pub nsid: u32,
}

impl LoggedError {
    /// The entries that are in use.
    pub fn decode_all(log: &[u8]) -> Vec<Self> {
        let entries = log.chunks_exact(ERROR_BYTES).map(|entry| Self {
            count: number(entry, 0, 8) as u64,
            queue: number(entry, 8, 2) as u16,
            id: number(entry, 10, 2) as u16,
            status: Status::from_field(number(entry, 12, 2) as u16 >> 1),
            block: number(entry, 16, 8) as u64,
            nsid: number(entry, 24, 4) as u32,
        });
        entries.filter(|entry| entry.count != 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn health_has_celsius_and_both_levels_of_throttling() {
        let mut page = [0; HEALTH_BYTES];
        assert_eq!(Health::decode(&page).celsius, None);
        (page[1], page[2], page[216], page[220], page[224], page[229]) = (0x43, 1, 2, 3, 10, 1);
        let expected = Health { celsius: Some(50), throttle_count: 5, throttle_seconds: 266 };
        assert_eq!(Health::decode(&page), expected);
    }

    #[test]
    fn unused_error_entries_are_left_out() {
        let mut log = [0; 3 * ERROR_BYTES];
        for (at, byte) in [(0, 7), (8, 2), (10, 9), (12, 0x03), (13, 0x85), (20, 1), (24, 5)] {
            log[ERROR_BYTES + at] = byte;
        }
        let expected = LoggedError {
            count: 7,
            queue: 2,
            id: 9,
            status: Status::READ_ERROR,
            block: 1 << 32,
            nsid: 5,
        };
        assert_eq!(LoggedError::decode_all(&log), [expected]);
    }
}
