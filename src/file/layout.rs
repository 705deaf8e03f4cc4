//! Which addresses of a file set each file has.
//!
//! Each file has whole pages of the addresses, so one mapping shows them all, and a block of the set is
//! a block of one file.

use std::{
    collections::HashMap,
    fs,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{self, PathBuf},
};

use super::{
    Header, OpenFile,
    probe::{last_page_before, page_bytes},
};
use crate::{Error, Result, error};

/// Each takes two mappings, of which Linux allows a process 65,530 by default.
const MOST_FILES: usize = 25_000;

/// Bytes of a file, for [`OpenOptions::join`](crate::OpenOptions::join).
#[derive(Clone, Debug)]
pub struct FilePart {
    path: PathBuf,
    bytes: Range<u64>,
    header: Range<u64>,
    header_sha256: Option<[u8; 32]>,
}

impl FilePart {
    /// These bytes of the file at `path`. They need no alignment.
    pub fn new(path: impl Into<PathBuf>, bytes: Range<u64>) -> Self {
        Self { path: path.into(), bytes, header: 0..0, header_sha256: None }
    }

    /// Sets the bytes of the file that describe them. If it is saved again with others there, calls
    /// fail.
    #[must_use]
    pub fn header(self, header: Range<u64>) -> Self {
        Self { header, ..self }
    }

    /// Sets the hash of the header as the caller parsed it. Joining fails if the file has another.
    #[doc(hidden)]
    #[must_use]
    pub fn header_sha256(self, hash: [u8; 32]) -> Self {
        Self { header_sha256: Some(hash), ..self }
    }

    /// The pages that hold this part, as if no other part were in its file.
    fn place(&self) -> Result<Placement> {
        let name = self.path.display();
        let failed = |cause| Error::os(format!("cannot open {name}"), cause);
        let found = fs::metadata(&self.path).map_err(failed)?;
        if !found.is_file() {
            return Err(error!(Invalid, "cannot join {name}: it is not a regular file"));
        }
        let (length, page) = (found.len(), page_bytes() as u64);
        for range in [&self.bytes, &self.header] {
            if range.start > range.end || range.end > length {
                return Err(error!(Invalid, "{name} has {length} bytes, and so not {range:?}"));
            }
        }
        let mut headers = Vec::new();
        if !self.header.is_empty() {
            headers.push(Header::new(self.header.clone(), self.header_sha256));
        }
        Ok(Placement {
            path: path::absolute(&self.path).map_err(failed)?,
            identity: (found.dev(), found.ino()),
            length,
            bytes: self.bytes.start / page * page
                ..self.bytes.end.next_multiple_of(page).min(length),
            start: 0,
            last_page: 0,
            headers,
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

    /// The file's own offset of one of the set's addresses.
    pub fn offset_of(&self, address: u64) -> u64 {
        self.bytes.start + (address - self.start)
    }

    /// The error for a file that its name no longer leads to.
    pub fn lost_name(&self) -> Error {
        error!(Invalid, "{} has been replaced, moved or deleted", self.path.display())
            .with_help("open the files again")
    }
}

/// The files of a set, in the order of their addresses.
#[derive(Clone)]
pub struct Layout {
    pub files: Vec<Placement>,
    /// The set's size.
    pub bytes: u64,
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
        Ok(Self { files: vec![only], bytes: length, is_joined: false })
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
        let mut bytes = 0u64;
        for file in &mut files {
            file.start = bytes;
            file.last_page = last_page_before(file.end());
            let pages = (file.bytes.end - file.bytes.start).next_multiple_of(page_bytes() as u64);
            let end = bytes.checked_add(pages);
            bytes = end.ok_or_else(|| error!(Unsupported, "the files have over 2^64 bytes"))?;
        }
        let start = |(part, owner): (&FilePart, Option<usize>)| match owner {
            Some(number) => files[number].start + (part.bytes.start - files[number].bytes.start),
            None => 0,
        };
        let starts = parts.iter().zip(owners).map(start).collect();
        Ok((Self { files, bytes, is_joined: true }, starts))
    }

    /// What messages call the set.
    pub fn name(&self) -> String {
        match &self.files[..] {
            [] => "the empty file".into(),
            [one] => one.path.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.path.display(), rest.len()),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_one_file_share_its_pages_and_an_empty_part_takes_none() {
        let (directory, page) = (tempfile::tempdir().unwrap(), page_bytes() as u64);
        let [a, b] = ["a", "b"].map(|name| directory.path().join(name));
        fs::write(&a, vec![0; 5 * page as usize]).unwrap();
        fs::write(&b, [0; 100]).unwrap();
        let parts =
            [(&a, 2 * page..2 * page + 1), (&b, 7..7), (&b, 7..9), (&a, page + 5..page + 6)];
        let (layout, starts) =
            Layout::join(&parts.map(|(path, bytes)| FilePart::new(path, bytes))).unwrap();
        assert_eq!((starts, layout.bytes), (vec![page, 0, 2 * page + 7, 5], 3 * page));
        let pieces: Vec<_> = layout.pieces(page..3 * page).collect();
        assert_eq!(pieces, [(0, page..2 * page), (1, 2 * page..2 * page + 100)]);
        assert_eq!(layout.pieces(2 * page + 512..3 * page).count(), 0);
        assert!(Layout::join(&[FilePart::new(&b, 0..101)]).is_err());
    }
}
