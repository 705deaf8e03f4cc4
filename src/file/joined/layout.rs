//! Which addresses of a joined drive each file has.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{self, PathBuf},
};

use crate::{
    Error, Result, error,
    file::{Backing, probe::page_bytes},
};

/// Each takes two mappings, of which Linux allows a process 65,530 by default.
const MOST_FILES: usize = 25_000;

/// Bytes of a file, for [`OpenOptions::join`](crate::OpenOptions::join).
#[derive(Clone, Debug)]
pub struct FilePart {
    path: PathBuf,
    bytes: Range<u64>,
    header: Range<u64>,
}

impl FilePart {
    /// These bytes of the file at `path`. They need no alignment.
    pub fn new(path: impl Into<PathBuf>, bytes: Range<u64>) -> Self {
        Self { path: path.into(), bytes, header: 0..0 }
    }

    /// Sets the bytes of the file that describe them. If it is saved again with others there, calls
    /// fail.
    #[must_use]
    pub fn header(self, header: Range<u64>) -> Self {
        Self { header, ..self }
    }
}

/// One file of a joined drive.
pub struct JoinedFile {
    pub path: PathBuf,
    /// Its device and inode.
    pub identity: (u64, u64),
    /// Its length when it was joined.
    pub length: u64,
    /// The bytes of it that the drive has: whole pages, or up to its end.
    pub bytes: Range<u64>,
    pub header: Range<u64>,
    /// The drive's address of the first of them.
    pub start: u64,
}

impl JoinedFile {
    /// The drive's address after its last byte. Zeros follow, to the end of that page.
    pub fn end(&self) -> u64 {
        self.start + (self.bytes.end - self.bytes.start)
    }

    /// Its own offset of one of the drive's addresses.
    pub fn offset_of(&self, address: u64) -> u64 {
        self.bytes.start + (address - self.start)
    }

    pub fn replaced(&self) -> Error {
        error!(Invalid, "{} has been replaced, moved or deleted", self.path.display())
            .with_help("open the files again")
    }

    /// Opens it again, with no lock.
    pub fn open(&self, writable: bool) -> Result<Backing> {
        let backing = Backing::open_unlocked(&self.path, writable, Some(self.length))?;
        let found = backing.file().metadata().map(|file| (file.dev(), file.ino()));
        if found.is_ok_and(|found| found == self.identity) {
            Ok(backing)
        } else {
            Err(self.replaced())
        }
    }
}

/// The files of a joined drive, in the order of their addresses.
pub struct Layout {
    pub files: Vec<JoinedFile>,
    /// The drive's size.
    pub bytes: u64,
}

fn hull(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}

impl Layout {
    /// Also returns the drive's address of each part. The parts of one file share its pages, or two
    /// writers could meet in a block without knowing.
    pub fn new(parts: &[FilePart]) -> Result<(Self, Vec<u64>)> {
        let (mut files, mut numbers) = (Vec::<JoinedFile>::new(), HashMap::new());
        let (page, mut owners) = (page_bytes() as u64, Vec::new());
        for FilePart { path, bytes, header } in parts {
            let name = path.display();
            let failed = |cause| Error::os(format!("cannot open {name}"), cause);
            let found = fs::metadata(path).map_err(failed)?;
            let (identity, length) = ((found.dev(), found.ino()), found.len());
            if !found.is_file() {
                return Err(error!(Invalid, "cannot join {name}: it is not a regular file"));
            }
            if let Some(bad) =
                [bytes, header].iter().find(|it| it.start > it.end || it.end > length)
            {
                return Err(error!(Invalid, "{name} has {length} bytes, and so not {bad:?}"));
            }
            if bytes.is_empty() {
                owners.push(None);
                continue;
            }
            let bytes = bytes.start / page * page..bytes.end.next_multiple_of(page).min(length);
            owners.push(Some(match numbers.entry(identity) {
                Entry::Occupied(number) => {
                    let file: &mut JoinedFile = &mut files[*number.get()];
                    (file.bytes, file.header) =
                        (hull(&file.bytes, &bytes), hull(&file.header, header));
                    *number.get()
                }
                Entry::Vacant(_) if files.len() == MOST_FILES => {
                    return Err(error!(Unsupported, "cannot join more than {MOST_FILES} files"));
                }
                Entry::Vacant(number) => {
                    let (path, header) = (path::absolute(path).map_err(failed)?, header.clone());
                    files.push(JoinedFile { path, identity, length, bytes, header, start: 0 });
                    *number.insert(files.len() - 1)
                }
            }));
        }
        let mut bytes = 0u64;
        for file in &mut files {
            file.start = bytes;
            let end = bytes.checked_add((file.bytes.end - file.bytes.start).next_multiple_of(page));
            bytes = end.ok_or_else(|| error!(Unsupported, "the files have over 2^64 bytes"))?;
        }
        let start = |(part, owner): (&FilePart, Option<usize>)| {
            owner.map_or(0, |it| files[it].start + (part.bytes.start - files[it].bytes.start))
        };
        let starts = parts.iter().zip(owners).map(start).collect();
        Ok((Self { files, bytes }, starts))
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
            Layout::new(&parts.map(|(path, bytes)| FilePart::new(path, bytes))).unwrap();
        assert_eq!((starts, layout.bytes), (vec![page, 0, 2 * page + 7, 5], 3 * page));
        let pieces: Vec<_> = layout.pieces(page..3 * page).collect();
        assert_eq!(pieces, [(0, page..2 * page), (1, 2 * page..2 * page + 100)]);
        assert_eq!(layout.pieces(2 * page + 512..3 * page).count(), 0);
        assert!(Layout::new(&[FilePart::new(&b, 0..101)]).is_err());
    }
}
