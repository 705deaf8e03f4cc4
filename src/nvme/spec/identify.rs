//! Identify data. Decoding takes any bytes: what to make of odd values is the driver's business.

use std::{ops::Range, time::Duration};

use super::PAGE;

/// The size of every identify structure.
pub const IDENTIFY_BYTES: usize = 4096;

type Page = [u8; IDENTIFY_BYTES];

fn get(page: &Page, field: Range<usize>) -> u64 {
    super::log::number(page, field.start, field.len()) as u64
}

fn put(page: &mut Page, field: Range<usize>, value: u64) {
    let length = field.len();
    page[field].copy_from_slice(&value.to_le_bytes()[..length]);
}

/// A drive's strings end up on terminals, so anything unprintable is replaced.
pub fn text(field: &[u8]) -> String {
    let printable = |&byte: &u8| match byte {
        0 => ' ',
        b' '..=b'~' => char::from(byte),
        _ => '?',
    };
    field.iter().map(printable).collect::<String>().trim().to_owned()
}

fn put_text(page: &mut Page, field: Range<usize>, text: &str) {
    let padded = text.bytes().chain(std::iter::repeat(b' '));
    page[field].iter_mut().zip(padded).for_each(|(to, byte)| *to = byte);
}

/// What a controller says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ControllerData {
    /// The PCI vendor id.
    pub vendor: u16,
    /// The serial number.
    pub serial: String,
    /// The model.
    pub model: String,
    /// The firmware revision.
    pub firmware: String,
    /// MDTS: a transfer is at most 2^mdts of the smallest page. Zero is no limit.
    pub mdts: u8,
    /// The NVMe version, as in the VS register.
    pub version: u32,
    /// RTD3E: how long a shutdown may take.
    pub shutdown_time: Duration,
    /// The highest namespace id.
    pub max_nsid: u32,
    /// Whether writes can sit in a volatile cache until a flush.
    pub write_cache: bool,
    /// Whether it has Dataset Management, by which blocks are discarded.
    pub has_dataset_management: bool,
    /// The host memory that it would like to have.
    pub host_memory: HostMemoryWish,
}

/// What a controller without DRAM asks of a host memory buffer (HMB). Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostMemoryWish {
    /// HMPRE: the size that it prefers. Zero if it wants none.
    pub preferred: u64,
    /// HMMIN: the least that it can use.
    pub least: u64,
    /// HMMINDS: the least that a contiguous part may have.
    pub least_part: u64,
    /// HMMAXD: the most parts. Zero is no limit.
    pub most_parts: u16,
}

impl ControllerData {
    const VENDOR: Range<usize> = 0..2;
    const SERIAL: Range<usize> = 4..24;
    const MODEL: Range<usize> = 24..64;
    const FIRMWARE: Range<usize> = 64..72;
    const MDTS: usize = 77;
    const VERSION: Range<usize> = 80..84;
    const RTD3E: Range<usize> = 88..92;
    const HMPRE: Range<usize> = 272..276;
    const HMMIN: Range<usize> = 276..280;
    const HMMINDS: Range<usize> = 332..336;
    const HMMAXD: Range<usize> = 336..338;
    const ENTRY_SIZES: Range<usize> = 512..514;
    const MAX_NSID: Range<usize> = 516..520;
    const ONCS: usize = 520;
    const WRITE_CACHE: usize = 525;

    /// Decodes the structure.
    pub fn decode(page: &Page) -> Self {
        Self {
            vendor: get(page, Self::VENDOR) as u16,
            serial: text(&page[Self::SERIAL]),
            model: text(&page[Self::MODEL]),
            firmware: text(&page[Self::FIRMWARE]),
            mdts: page[Self::MDTS],
            version: get(page, Self::VERSION) as u32,
            shutdown_time: Duration::from_micros(get(page, Self::RTD3E)),
            max_nsid: get(page, Self::MAX_NSID) as u32,
            write_cache: page[Self::WRITE_CACHE] & 1 == 1,
            has_dataset_management: page[Self::ONCS] & 4 != 0,
            host_memory: HostMemoryWish {
                preferred: get(page, Self::HMPRE) * PAGE,
                least: get(page, Self::HMMIN) * PAGE,
                least_part: get(page, Self::HMMINDS) * PAGE,
                most_parts: get(page, Self::HMMAXD) as u16,
            },
        }
    }

    /// Encodes the structure.
    pub fn encode(&self) -> Page {
        let mut page = [0; IDENTIFY_BYTES];
        put(&mut page, Self::VENDOR, self.vendor.into());
        page[Self::ONCS] = 4 * u8::from(self.has_dataset_management);
        put(&mut page, Self::HMPRE, self.host_memory.preferred / PAGE);
        put(&mut page, Self::HMMIN, self.host_memory.least / PAGE);
        put(&mut page, Self::HMMINDS, self.host_memory.least_part / PAGE);
        put(&mut page, Self::HMMAXD, self.host_memory.most_parts.into());
        put_text(&mut page, Self::SERIAL, &self.serial);
        put_text(&mut page, Self::MODEL, &self.model);
        put_text(&mut page, Self::FIRMWARE, &self.firmware);
        page[Self::MDTS] = self.mdts;
        put(&mut page, Self::VERSION, self.version.into());
        put(&mut page, Self::RTD3E, self.shutdown_time.as_micros() as u64);
        put(&mut page, Self::ENTRY_SIZES, 0x4466);
        put(&mut page, Self::MAX_NSID, self.max_nsid.into());
        page[Self::WRITE_CACHE] = self.write_cache.into();
        page
    }
}

/// What a controller says of a namespace, in the format in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NamespaceData {
    /// The number of blocks.
    pub blocks: u64,
    /// How many may be allocated. Zero if the namespace is inactive.
    pub capacity: u64,
    /// The index of the format in use.
    pub format: u8,
    /// A block is 2^block_shift bytes.
    pub block_shift: u8,
    /// Bytes of metadata with each block.
    pub metadata: u16,
    /// Whether that metadata travels with the data.
    pub inline_metadata: bool,
    /// Whether writes are refused.
    pub write_protected: bool,
    /// NOIOB: a command that crosses a multiple of this many blocks is slow. Zero if none is.
    pub boundary: u16,
}

impl NamespaceData {
    const BLOCKS: Range<usize> = 0..8;
    const CAPACITY: Range<usize> = 8..16;
    const LAST_FORMAT: usize = 25;
    const FLBAS: usize = 26;
    const NOIOB: Range<usize> = 46..48;
    const ATTRIBUTES: usize = 99;
    const FORMATS: usize = 128;

    /// Decodes the structure.
    pub fn decode(page: &Page) -> Self {
        let flbas = page[Self::FLBAS];
        // The two high bits of the index count only with more than 16 formats.
        let high = if page[Self::LAST_FORMAT] >= 16 { flbas >> 5 & 3 } else { 0 };
        let format = high << 4 | flbas & 0xf;
        let at = Self::FORMATS + 4 * usize::from(format);
        Self {
            blocks: get(page, Self::BLOCKS),
            capacity: get(page, Self::CAPACITY),
            format,
            block_shift: page[at + 2],
            metadata: get(page, at..at + 2) as u16,
            inline_metadata: flbas & 0x10 != 0,
            write_protected: page[Self::ATTRIBUTES] & 1 == 1,
            boundary: get(page, Self::NOIOB) as u16,
        }
    }

    /// Encodes the structure, with the format in use as its last.
    pub fn encode(&self) -> Page {
        let mut page = [0; IDENTIFY_BYTES];
        put(&mut page, Self::BLOCKS, self.blocks);
        put(&mut page, Self::CAPACITY, self.capacity);
        page[Self::LAST_FORMAT] = self.format;
        page[Self::FLBAS] =
            self.format >> 4 << 5 | u8::from(self.inline_metadata) << 4 | self.format & 0xf;
        put(&mut page, Self::NOIOB, self.boundary.into());
        page[Self::ATTRIBUTES] = self.write_protected.into();
        let at = Self::FORMATS + 4 * usize::from(self.format);
        put(&mut page, at..at + 2, self.metadata.into());
        page[at + 2] = self.block_shift;
        page
    }
}

/// The ids in an active namespace list.
pub fn namespace_list(page: &Page) -> Vec<u32> {
    let ids = page.as_chunks::<4>().0.iter().map(|id| u32::from_le_bytes(*id));
    ids.take_while(|&id| id != 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_index_has_high_bits_only_past_sixteen_formats() {
        let mut page = [0; IDENTIFY_BYTES];
        page[26] = 0b010_0001;
        page[128 + 4 + 2] = 9;
        page[128 + 17 * 4 + 2] = 12;
        assert_eq!(NamespaceData::decode(&page).block_shift, 9);
        page[25] = 17;
        assert_eq!(NamespaceData::decode(&page).block_shift, 12);
    }

    #[test]
    fn strings_lose_their_control_characters() {
        let mut page = [0; IDENTIFY_BYTES];
        page[24..32].copy_from_slice(b" a\x1b[2Jb ");
        assert_eq!(ControllerData::decode(&page).model, "a?[2Jb");
    }

    #[test]
    fn a_page_of_ones_decodes() {
        let page = [0xff; IDENTIFY_BYTES];
        assert_eq!(NamespaceData::decode(&page).format, 63);
        assert_eq!(ControllerData::decode(&page).mdts, 255);
        assert_eq!(namespace_list(&page).len(), 1024);
    }
}
