//! Which addresses of a file set each file has.
//!
//! Each file has whole pages of the addresses, so one mapping shows them all, and a block of the set is
//! a block of one file. A set's callers name its bytes by *offsets*. Those are the addresses too, unless the
//! set is *packed*: then each file's offsets start where those of the one before end.

use std::{
    collections::HashMap,
    fs,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use super::{Header, OpenFile, ZONE, probe::last_page_before};
use crate::{Error, Result, error, system::page_bytes};

/// Each takes two mappings, of which Linux allows a process 65,530 by default.
const MOST_FILES: usize = 25_000;

/// A file of this size starts at an address that lets Linux map its large folios as huge pages.
const LEAST_ALIGNED_BYTES: u64 = 16 << 20;
/// The hole before such a file takes two more mappings, for which larger sets have no room.
const MOST_ALIGNED_FILES: usize = MOST_FILES / 3;

/// Bytes of a file, for [`OpenOptions::join`](crate::OpenOptions::join).
#[derive(Clone, Debug)]
pub struct FilePart {
    path: PathBuf,
    bytes: Range<u64>,
    headers: Vec<Header>,
    /// The device and inode that the path must lead to, for a part of a file that is open already.
    identity: Option<(u64, u64)>,
}

impl FilePart {
    /// These bytes of the file at `path`. They need no alignment.
    pub fn new(path: impl Into<PathBuf>, bytes: Range<u64>) -> Self {
        Self { path: path.into(), bytes, headers: Vec::new(), identity: None }
    }

    /// Sets the bytes of the file that describe them. If it is saved again with others there, calls
    /// fail.
    #[must_use]
    pub fn header(self, header: Range<u64>) -> Self {
        self.described_by(Header::new(header, None))
    }

    /// Sets the header, with its hash as the caller parsed it. Joining fails if the file has another.
    #[doc(hidden)]
    #[must_use]
    pub fn hashed_header(self, header: Range<u64>, sha256: [u8; 32]) -> Self {
        self.described_by(Header::new(header, Some(sha256)))
    }

    pub(crate) fn at_path(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    pub(crate) fn described_by(self, header: Header) -> Self {
        let headers = if header.bytes().is_empty() { Vec::new() } else { vec![header] };
        Self { headers, ..self }
    }

    /// The pages that hold this part, as if no other part were in its file.
    fn place(&self) -> Result<Placement> {
        let name = self.path.display();
        let failed = |cause| Error::os(format!("cannot open {name}"), cause);
        let found = fs::metadata(&self.path).map_err(failed)?;
        if !found.is_file() {
            return Err(error!(Invalid, "cannot join {name}: it is not a regular file"));
        }
        if self.identity.is_some_and(|identity| identity != (found.dev(), found.ino())) {
            return Err(lost_name(&self.path));
        }
        let (length, page) = (found.len(), page_bytes());
        for range in self.headers.iter().map(Header::bytes).chain([&self.bytes]) {
            if range.start > range.end || range.end > length {
                return Err(error!(Invalid, "{name} has {length} bytes, and so not {range:?}"));
            }
        }
        Ok(Placement {
            path: path::absolute(&self.path).map_err(failed)?,
            identity: (found.dev(), found.ino()),
            length,
            bytes: self.bytes.start / page * page
                ..self.bytes.end.next_multiple_of(page).min(length),
            start: 0,
            last_page: 0,
            headers: self.headers.clone(),
        })
    }
}

/// One file of a set.
#[derive(Clone)]
pub struct Placement {
    pub path: PathBuf,
    /// The file's device and inode.
    pub identity: (u64, u64),
    /// The file's length when the set was opened.
    pub length: u64,
    /// The bytes of the file that the set has: whole pages, or up to its end.
    pub bytes: Range<u64>,
    /// The set's address of the first of those bytes.
    pub start: u64,
    /// The set's address of the file's last page.
    pub last_page: u64,
    /// The bytes of the file that describe its parts.
    pub headers: Vec<Header>,
}

impl Placement {
    /// The set's address after the file's last byte. Zeros follow, to the end of that page.
    pub fn end(&self) -> u64 {
        self.start + (self.bytes.end - self.bytes.start)
    }

    /// The set's addresses of the file's bytes.
    pub fn addresses(&self) -> Range<u64> {
        self.start..self.end()
    }

    /// The file's own offset of one of the set's addresses.
    pub fn offset_of(&self, address: u64) -> u64 {
        self.bytes.start + (address - self.start)
    }

    /// The error for a file that its name no longer leads to.
    pub fn lost_name(&self) -> Error {
        lost_name(&self.path)
    }
}

fn lost_name(path: &Path) -> Error {
    error!(Invalid, "{} has been replaced, moved or deleted", path.display())
        .with_help("open the files again")
}

/// Bytes of one file of a set.
#[derive(Clone)]
pub struct Span {
    /// The file's number.
    pub file: usize,
    pub addresses: Range<u64>,
    /// The set's offset of the first byte.
    pub offset: u64,
}

impl Span {
    fn end_offset(&self) -> u64 {
        self.offset + (self.addresses.end - self.addresses.start)
    }
}

/// The files of a set, in the order of their addresses.
#[derive(Clone)]
pub struct Layout {
    pub files: Vec<Placement>,
    /// The number of addresses.
    pub mapped_bytes: u64,
    /// The number of offsets, which is the set's size.
    pub size: u64,
    /// All of the files' bytes, in the order of their offsets.
    spans: Vec<Span>,
    /// Whether any byte's offset is not its address.
    pub is_packed: bool,
    /// Whether the set is made of parts. A part that is cut short then fails every call.
    pub is_joined: bool,
}

impl Layout {
    /// The layout of a set that is all of one file.
    pub fn whole(file: &OpenFile) -> Result<Self> {
        let (path, length) = (file.path().to_owned(), file.bytes());
        let found = file.file().metadata();
        let found =
            found.map_err(|cause| Error::os(format!("cannot open {}", path.display()), cause))?;
        let identity = (found.dev(), found.ino());
        let only = Placement {
            path,
            identity,
            length,
            bytes: 0..length,
            start: 0,
            last_page: last_page_before(length),
            headers: Vec::new(),
        };
        Ok(Self::unpacked(vec![only], length, false))
    }

    fn unpacked(files: Vec<Placement>, bytes: u64, is_joined: bool) -> Self {
        let span = |(file, placement): (usize, &Placement)| Span {
            file,
            addresses: placement.addresses(),
            offset: placement.start,
        };
        let spans = files.iter().enumerate().map(span).collect();
        Self { files, mapped_bytes: bytes, size: bytes, spans, is_packed: false, is_joined }
    }

    /// The layout of whole files that follow each other, and the offset of each.
    pub fn concat(paths: &[PathBuf], writable: bool) -> Result<(Self, Vec<u64>)> {
        let whole = |path: &PathBuf| {
            let failed = |cause| Error::os(format!("cannot open {}", path.display()), cause);
            Ok(FilePart::new(path, 0..fs::metadata(path).map_err(failed)?.len()))
        };
        let parts = paths.iter().map(whole).collect::<Result<Vec<_>>>()?;
        let (mut layout, addresses) = Self::join(&parts)?;
        let (mut starts, mut spans, mut size) = (Vec::new(), Vec::new(), 0u64);
        for (part, address) in parts.iter().zip(addresses) {
            starts.push(size);
            for (file, addresses) in layout.pieces(address..address + part.bytes.end) {
                spans.push(Span { file, addresses, offset: size });
            }
            size = size.checked_add(part.bytes.end).ok_or_else(too_large)?;
        }
        if writable && spans.len() > layout.files.len() {
            return Err(error!(Invalid, "a file is listed twice, and so cannot be written"));
        }
        layout.is_packed = spans.iter().any(|span| span.offset != span.addresses.start);
        (layout.spans, layout.size) = (spans, size);
        Ok((layout, starts))
    }

    /// The layout of `parts`, and the set's address of each. The parts of one file share its pages, or
    /// two writers could meet in a block without knowing.
    pub fn join(parts: &[FilePart]) -> Result<(Self, Vec<u64>)> {
        let (mut files, mut numbers) = (Vec::<Placement>::new(), HashMap::new());
        // The number of each part's file. An empty part has none.
        let mut owners = Vec::new();
        for part in parts {
            let placement = part.place()?;
            if part.bytes.is_empty() {
                owners.push(None);
                continue;
            }
            let number = *numbers.entry(placement.identity).or_insert(files.len());
            owners.push(Some(number));
            if let Some(file) = files.get_mut(number) {
                file.bytes.start = file.bytes.start.min(placement.bytes.start);
                file.bytes.end = file.bytes.end.max(placement.bytes.end);
                file.headers.extend(placement.headers);
                // Tensors of one file mostly have one header.
                file.headers.dedup();
            } else if number < MOST_FILES {
                files.push(placement);
            } else {
                return Err(error!(Unsupported, "cannot join more than {MOST_FILES} files"));
            }
        }
        let (mut bytes, may_align) = (0u64, files.len() <= MOST_ALIGNED_FILES);
        // Linux aligns the mapping for the first file.
        let origin = files.first().map_or(0, |first| first.bytes.start);
        for file in &mut files {
            if may_align && file.bytes.end - file.bytes.start >= LEAST_ALIGNED_BYTES {
                let hole = file.bytes.start.wrapping_sub(origin).wrapping_sub(bytes) % ZONE;
                bytes = bytes.checked_add(hole).ok_or_else(too_large)?;
            }
            file.start = bytes;
            file.last_page = last_page_before(file.end());
            let pages = (file.bytes.end - file.bytes.start).next_multiple_of(page_bytes());
            bytes = bytes.checked_add(pages).ok_or_else(too_large)?;
        }
        let start = |(part, owner): (&FilePart, Option<usize>)| match owner {
            Some(number) => files[number].start + (part.bytes.start - files[number].bytes.start),
            None => 0,
        };
        let starts = parts.iter().zip(owners).map(start).collect();
        Ok((Self::unpacked(files, bytes, true), starts))
    }

    /// What messages call the set.
    pub fn name(&self) -> String {
        match &self.files[..] {
            [] => "the empty file".into(),
            [one] => one.path.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.path.display(), rest.len()),
        }
    }

    /// The addresses between files that are in no file's pages.
    pub fn holes(&self) -> impl Iterator<Item = Range<u64>> {
        let after = |file: &Placement| file.end().next_multiple_of(page_bytes());
        let between = self.files.windows(2).map(move |two| after(&two[0])..two[1].start);
        between.filter(|hole| !hole.is_empty())
    }

    /// The parts of `offsets` that files have.
    #[inline]
    pub fn spans(&self, offsets: Range<u64>) -> impl Iterator<Item = Span> {
        let first = self.spans.partition_point(|span| span.end_offset() <= offsets.start);
        let later = self.spans[first..].iter();
        later.take_while(move |span| span.offset < offsets.end).map(move |span| {
            let (offset, end) =
                (offsets.start.max(span.offset), offsets.end.min(span.end_offset()));
            let start = span.addresses.start + (offset - span.offset);
            Span { file: span.file, addresses: start..start + (end - offset), offset }
        })
    }

    /// A range that has the addresses of all `offsets`.
    pub fn addresses_around(&self, offsets: &Range<u64>) -> Range<u64> {
        if !self.is_packed || offsets.is_empty() {
            return offsets.clone();
        }
        if *offsets == (0..self.size) {
            return 0..self.mapped_bytes;
        }
        let all = self.spans(offsets.clone()).map(|span| span.addresses);
        all.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end)).unwrap_or(0..0)
    }

    /// The parts of files that have `offsets`, to be joined with others. Each keeps its file's headers.
    pub fn parts(&self, offsets: Range<u64>) -> impl Iterator<Item = FilePart> {
        self.spans(offsets).map(|Span { file, addresses, .. }| {
            let file = &self.files[file];
            let bytes = file.offset_of(addresses.start)..file.offset_of(addresses.end);
            FilePart {
                identity: Some(file.identity),
                headers: file.headers.clone(),
                ..FilePart::new(&file.path, bytes)
            }
        })
    }

    /// The number of each file that has any of `addresses`, and those that it has.
    pub fn pieces(
        &self,
        addresses: Range<u64>,
    ) -> impl Iterator<Item = (usize, Range<u64>)> + Clone {
        let first = self.files.partition_point(|file| file.end() <= addresses.start);
        let later = (first..).zip(&self.files[first..]);
        later.take_while(move |(_, file)| file.start < addresses.end).map(move |(number, file)| {
            (number, addresses.start.max(file.start)..addresses.end.min(file.end()))
        })
    }
}

fn too_large() -> Error {
    error!(Unsupported, "the files have over 2^64 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_one_file_share_its_pages_and_an_empty_part_takes_none() {
        let (directory, page) = (tempfile::tempdir().unwrap(), page_bytes());
        let [a, b] = ["a", "b"].map(|name| directory.path().join(name));
        fs::write(&a, vec![0; 5 * page as usize]).unwrap();
        fs::write(&b, [0; 100]).unwrap();
        let parts =
            [(&a, 2 * page..2 * page + 1), (&b, 7..7), (&b, 7..9), (&a, page + 5..page + 6)];
        let (layout, starts) =
            Layout::join(&parts.map(|(path, bytes)| FilePart::new(path, bytes))).unwrap();
        assert_eq!((starts, layout.mapped_bytes), (vec![page, 0, 2 * page + 7, 5], 3 * page));
        let pieces: Vec<_> = layout.pieces(page..3 * page).collect();
        assert_eq!(pieces, [(0, page..2 * page), (1, 2 * page..2 * page + 100)]);
        assert_eq!(layout.pieces(2 * page + 512..3 * page).count(), 0);
        assert!(Layout::join(&[FilePart::new(&b, 0..101)]).is_err());
    }
}
