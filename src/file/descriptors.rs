//! The open files of a set. A small set holds all of its files open, and a large one a few at a time.

use std::{collections::VecDeque, os::unix::fs::MetadataExt, sync::Arc};

use parking_lot::Mutex;

use super::{OpenFile, layout::Layout, open::OpenMode};
use crate::Result;

/// Each open file takes up to three descriptors.
pub const MOST_OPEN: usize = 32;

/// A set's layout, and the way to a descriptor of each file.
pub struct Descriptors {
    pub layout: Layout,
    pub mode: OpenMode,
    /// Whether a file is told not to read ahead as it is opened.
    reads_at_random: bool,
    /// Every file of a small set. A large set holds none.
    held: Vec<Arc<OpenFile>>,
    /// The open files of a large set by their numbers, with the one that was used last at the back.
    recent: Mutex<VecDeque<(usize, Arc<OpenFile>)>>,
}

impl Descriptors {
    /// `opened` has every file of the layout, or else none.
    pub fn new(
        layout: Layout,
        mut opened: Vec<OpenFile>,
        mode: OpenMode,
        reads_at_random: bool,
    ) -> Result<Self> {
        let mut descriptors =
            Self { layout, mode, reads_at_random, held: Vec::new(), recent: Mutex::default() };
        let count = descriptors.layout.files.len();
        if opened.is_empty() && count <= MOST_OPEN {
            opened = (0..count).map(|it| descriptors.open_by_name(it)).collect::<Result<_>>()?;
        }
        for mut file in opened {
            if mode.writable {
                file.lock()?;
            }
            if reads_at_random {
                file.read_no_page_ahead();
            }
            descriptors.held.push(Arc::new(file));
        }
        Ok(descriptors)
    }

    /// Every file, if the set is small.
    pub fn held(&self) -> &[Arc<OpenFile>] {
        &self.held
    }

    fn open_by_name(&self, number: usize) -> Result<OpenFile> {
        let placement = &self.layout.files[number];
        let file = match OpenFile::open_as(&placement.path, self.mode) {
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {
                return Err(placement.lost_name());
            }
            opened => opened?.with_length(placement.length),
        };
        let identity = file.file().metadata().map(|found| (found.dev(), found.ino()));
        if identity.ok() != Some(placement.identity) {
            return Err(placement.lost_name());
        }
        if self.reads_at_random {
            file.read_no_page_ahead();
        }
        Ok(file)
    }

    /// The file `number`, or `None` if too many others are in use. For a file of a large set that has
    /// lost its name, it is an error of the kind `Invalid`.
    pub fn try_open(&self, number: usize) -> Result<Option<Arc<OpenFile>>> {
        if let Some(file) = self.held.get(number) {
            return Ok(Some(file.clone()));
        }
        let mut recent = self.recent.lock();
        let file = match recent.iter().position(|(known, _)| *known == number) {
            Some(place) => recent.remove(place).expect("it was just found").1,
            None => {
                if recent.len() == MOST_OPEN {
                    let unused = recent.iter().position(|(_, file)| Arc::strong_count(file) == 1);
                    let Some(unused) = unused else { return Ok(None) };
                    recent.remove(unused);
                }
                Arc::new(self.open_by_name(number)?)
            }
        };
        recent.push_back((number, file.clone()));
        Ok(Some(file))
    }

    /// The file `number`, for a caller that uses one file at a time and so may pass the limit.
    pub fn open(&self, number: usize) -> Result<Arc<OpenFile>> {
        match self.try_open(number)? {
            Some(file) => Ok(file),
            None => self.open_by_name(number).map(Arc::new),
        }
    }
}
