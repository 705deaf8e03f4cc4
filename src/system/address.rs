//! Where a function is on the PCI bus, and what it is.

use std::fmt;

/// Domain, bus, device and function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    /// The domain. Behind Intel's VMD it needs more than 16 bits.
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The device: 0 to 31.
    pub device: u8,
    /// The function: 0 to 7.
    pub function: u8,
}

impl PciAddress {
    /// Parses `0000:05:00.0` or `05:00.0`, in either case. The domain may have up to eight digits,
    /// as `nvidia-smi` prints it.
    pub fn parse(text: &str) -> Option<Self> {
        let number = |digits: &str, least: usize, most: usize| {
            let fits = (least..=most).contains(&digits.len())
                && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|_| fits)
        };
        let (rest, function) = text.split_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0000", rest));
        Some(Self {
            domain: number(domain, 4, 8)?,
            bus: number(bus, 2, 2)? as u8,
            device: number(device, 2, 2).filter(|&device| device < 32)? as u8,
            function: number(function, 1, 1).filter(|&function| function < 8)? as u8,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
    }
}

/// A vendor's id, and its id for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciId(pub u16, pub u16);

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_becomes_the_kernels() {
        for text in ["0000:c5:1f.7", "c5:1f.7", "00000000:C5:1F.7"] {
            assert_eq!(PciAddress::parse(text).unwrap().to_string(), "0000:c5:1f.7");
        }
        assert_eq!(PciAddress::parse("10000:01:00.0").unwrap().to_string(), "10000:01:00.0");
    }

    #[test]
    fn file_names_are_not_addresses() {
        for text in ["", "5:0.0", "05:20.0", "05:00.8", "+5:00.0", "./05:00.0", "05:00.0.bin"] {
            assert_eq!(PciAddress::parse(text), None, "{text}");
        }
    }
}
