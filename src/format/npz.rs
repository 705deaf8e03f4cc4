//! Zip archives: NumPy's `.npz` files, and the members of any other.

use std::{io, ops::Range};

use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ReaderAt, ZipLocator};

use super::{Contents, TensorInfo, npy, source::Source};
use crate::{Result, error, wait};

/// Each member takes a read or three.
const MOST_MEMBERS: usize = 1 << 20;

/// One file of an archive.
pub struct ZipMember {
    /// Its path there.
    pub name: String,
    /// Its bytes in the source, unless it is compressed or encrypted.
    pub bytes: Option<Range<u64>>,
}

/// A source from its image's start on.
struct Window<'a>(&'a Source<'a>);

impl ReaderAt for Window<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let data = self.0.some(self.0.start.saturating_add(offset), buffer.len() as u64);
        let data = data.map_err(io::Error::other)?;
        buffer[..data.len()].copy_from_slice(&data);
        Ok(data.len())
    }
}

/// The members of the archive that ends where `source` does.
pub fn zip_members(source: &Source) -> Result<Vec<ZipMember>> {
    let name = source.name();
    let damaged = |cause| error!(Invalid, "{name} is a damaged or truncated zip archive: {cause}");
    let (mut buffer, size) = (vec![0; RECOMMENDED_BUFFER_SIZE], source.size - source.start);
    let archive = ZipLocator::new().locate_in_reader(Window(source), &mut buffer, size);
    let archive = archive.map_err(|(_, cause)| damaged(cause))?;
    let (mut entries, mut members) = (archive.entries(&mut buffer), Vec::new());
    while let Some(entry) = entries.next_entry().map_err(damaged)? {
        if members.len() == MOST_MEMBERS {
            return Err(error!(Invalid, "{name} is a zip archive of over {MOST_MEMBERS} files"));
        }
        wait::check_interrupt()?;
        let (start, end) =
            archive.get_entry(entry.wayfinder()).map_err(damaged)?.compressed_data_range();
        source.require(u128::from(source.start) + u128::from(end), "a member")?;
        let is_plain =
            entry.compression_method() == CompressionMethod::STORE && !entry.flags().is_encrypted();
        members.push(ZipMember {
            name: String::from_utf8_lossy(entry.file_path().as_ref()).into(),
            bytes: is_plain.then(|| source.start + start..source.start + end),
        });
    }
    Ok(members)
}

fn array(source: &Source, member: &ZipMember, name: &str) -> Result<TensorInfo> {
    let place = format!("{} in {}", member.name, source.name());
    let Some(bytes) = &member.bytes else {
        return Err(error!(Invalid, "{place} is compressed or encrypted")
            .with_help("save it with numpy.savez, not savez_compressed"));
    };
    if source.some(bytes.start, npy::MAGIC.len() as u64)? == npy::MAGIC {
        let array = npy::array(source, bytes.start, name.into())?;
        if array.offset + array.length <= bytes.end {
            return Ok(array);
        }
    }
    Err(error!(Invalid, "{place} is damaged"))
}

/// The arrays among an archive's `members`.
pub fn contents(source: &Source, members: &[ZipMember]) -> Result<Contents> {
    let mut contents = Contents::default();
    for member in members {
        if let Some(name) = member.name.strip_suffix(".npy") {
            wait::check_interrupt()?;
            contents.insert(name.into(), array(source, member, name));
        }
    }
    if !members.is_empty() && contents.names().len() == 0 {
        return Err(error!(Invalid, "{} is a zip archive with no .npy file", source.name())
            .with_help("unpack it"));
    }
    Ok(contents)
}
