//! The few files of a joined drive that are open.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::layout::JoinedFile;
use crate::{Result, file::medium::Medium};

/// Each takes two descriptors, or three if it is writable.
const MOST_OPEN: usize = 32;

/// Each open file's number, the one that was used last at the back.
#[derive(Default)]
pub struct Descriptors(Mutex<VecDeque<(usize, Arc<Medium>)>>);

impl Descriptors {
    /// Returns nothing if too many other files are in use.
    pub fn open(
        &self,
        number: usize,
        file: &JoinedFile,
        writable: bool,
    ) -> Result<Option<Arc<Medium>>> {
        let mut open = self.0.lock();
        let medium = match open.iter().position(|(known, _)| *known == number) {
            Some(place) => open.remove(place).expect("it was just found").1,
            None => {
                if open.len() == MOST_OPEN {
                    let unused = open.iter().position(|(_, it)| Arc::strong_count(it) == 1);
                    let Some(unused) = unused else { return Ok(None) };
                    open.remove(unused);
                }
                let backing = file.open(writable)?;
                backing.read_no_page_ahead();
                Arc::new(Medium::new(Arc::new(backing)))
            }
        };
        open.push_back((number, medium.clone()));
        Ok(Some(medium))
    }
}
