//! What a file set has in the page cache, and its mappings of that.

use std::ops::Range;

use super::{
    Engine, FileSet, OpenFile, Segment, ZONE,
    layout::Span,
    mapping::Mapping,
    mappings::Mappings,
    probe::{self, Probe},
    residency::Presence,
};
use crate::{ErrorKind, Result, error, system::page_bytes};

impl FileSet {
    /// The mappings, while they show the files.
    pub(super) fn mappings(&self) -> Option<&Mappings> {
        self.mappings.as_ref().filter(|mappings| !mappings.is_retired())
    }

    /// The mapping for copies, while no page of it has failed.
    #[inline]
    pub(super) fn mapping(&self) -> Option<&Mapping> {
        self.mappings()?.copies.as_ref().filter(|mapping| mapping.is_intact())
    }

    /// The mapping for copies, if it may be stored to.
    pub(super) fn mapping_for_stores(&self) -> Option<&Mapping> {
        // A test's interceptor must see every write.
        #[cfg(feature = "internals")]
        if self.health.interceptor.get().is_some() {
            return None;
        }
        self.mapping().filter(|mapping| mapping.is_writable())
    }

    /// The mappings, or why the set's zones can be neither filled nor pinned.
    pub(super) fn zone_mappings(&self) -> Result<&Mappings> {
        if self.only_file().is_some_and(OpenFile::is_device) {
            return Err(error!(Unsupported, "a block device does not show when it has changed"));
        }
        if self.probes.contains(&Probe::None) {
            return Err(error!(
                Unsupported,
                "its file system tells only its writers what is cached"
            ));
        }
        self.mappings().ok_or_else(|| error!(Unsupported, "it cannot be mapped"))
    }

    /// How to read `bytes` of the set, which are all in the file `number`.
    #[inline]
    pub(super) fn presence(&self, number: usize, bytes: &Range<u64>) -> Presence {
        match self.mapping() {
            None => Presence::Missing,
            Some(_) if self.options.engine == Engine::Mmap => Presence::Cached,
            Some(mapping) => self.residency.classify(
                self.probes[number],
                mapping,
                bytes.start,
                bytes.end - bytes.start,
            ),
        }
    }

    /// Finds out whether `bytes` of the file `number` are cached, where their presence is unknown.
    pub(super) fn learn_presence(&self, number: usize, bytes: &Range<u64>) -> bool {
        let is_cached = self.samples_are_cached(number, bytes);
        self.residency.note(bytes.start, is_cached);
        is_cached
    }

    fn samples_are_cached(&self, number: usize, bytes: &Range<u64>) -> bool {
        let offset = self.descriptors.layout.files[number].offset_of(bytes.start);
        let file = self.descriptors.open(number);
        file.is_ok_and(|file| {
            probe::samples_are_cached(file.file(), offset, bytes.end - bytes.start)
        })
    }

    /// Whether the page with byte `offset` of the set is known to be cached.
    pub(super) fn has_page_at(&self, offset: u64) -> bool {
        self.descriptors.layout.spans(offset..offset + 1).all(|Span { file, addresses, .. }| {
            let can_ask = matches!(self.probes[file], Probe::Always | Probe::Mincore);
            self.residency.is_known_cached(&addresses)
                || can_ask && self.mapping().is_some_and(|it| it.is_cached(addresses.start, 1))
        })
    }

    /// Starts to read the pages of the file `number` that a write to `addresses` covers in part. A write call
    /// would read them one by one, while it keeps the file's other writers waiting.
    pub(super) fn read_partial_pages_ahead(&self, number: usize, addresses: &Range<u64>) {
        let (placement, page) = (&self.descriptors.layout.files[number], page_bytes());
        let mut pages = Vec::from_iter(
            [addresses.start, addresses.end]
                .iter()
                .filter(|&end| end % page != 0)
                .map(|end| end / page),
        );
        pages.dedup();
        if !pages.is_empty()
            && !self.is_in_memory()
            && let Ok(file) = self.descriptors.open(number)
        {
            pages
                .iter()
                .for_each(|number| file.read_ahead(placement.offset_of(number * page), page));
        }
    }

    /// Whether all of a zone is in the page cache.
    pub(super) fn is_zone_cached(&self, zone: u64) -> bool {
        let Some(mappings) = self.mappings() else { return false };
        let layout = &self.descriptors.layout;
        layout.pieces(zone * ZONE..(zone + 1) * ZONE).all(|(number, bytes)| {
            let length = bytes.end - bytes.start;
            let start = mappings.zones.pointer(bytes.start, length);
            let are_cached = |length| probe::all_cached(start, length as usize).unwrap_or(false);
            match self.probes[number] {
                Probe::Always => true,
                // One page is quicker to ask about, and settles most zones that are not cached.
                Probe::Mincore => are_cached(1) && are_cached(length),
                Probe::NoWait => self.samples_are_cached(number, &bytes),
                Probe::None => false,
            }
        })
    }

    /// Fills `to` from the mapping at the set's `address`, in the file `number`. It waits for the disk if
    /// the bytes are not cached. Returns false if the mapping has failed or the file has shrunk.
    ///
    /// # Safety
    /// The segments must be writable.
    #[inline]
    pub(super) unsafe fn copy_mapped(
        &self,
        number: usize,
        address: u64,
        to: impl Iterator<Item = Segment>,
    ) -> bool {
        let Some(mapping) = self.mapping() else { return false };
        self.note(Engine::Mmap);
        // SAFETY: the caller's promise.
        self.confirm_copies(mapping, number, unsafe { mapping.copy_to_segments(address, to) })
    }

    /// Whether the copies so far from the file `number`, up to the address `end`, have its data.
    #[inline]
    pub(super) fn confirm_copies(&self, mapping: &Mapping, number: usize, end: u64) -> bool {
        let placement = &self.descriptors.layout.files[number];
        mapping.confirm_copies(end, placement.last_page, |end| {
            match self.descriptors.open(number) {
                Ok(file) => file.extent().is_ok_and(|now| now.bytes >= placement.offset_of(end)),
                // A file that has lost its name cannot be asked.
                Err(error) => error.kind() == ErrorKind::Invalid,
            }
        })
    }
}
