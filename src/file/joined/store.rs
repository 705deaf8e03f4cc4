//! Joined files: their mappings, their state, and syncing them.

use std::{
    collections::BTreeSet,
    io,
    ops::Range,
    os::fd::AsRawFd,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::{
    changes::Changes,
    descriptors::Descriptors,
    layout::{FilePart, JoinedFile, Layout},
};
use crate::{
    Error, Result, error,
    file::{
        Backing, FileVersion, Files, Mapped, PageCache, Reader, StrictVersion, Visitor,
        medium::Medium,
        pool::Pool,
        probe::{Probe, all_cached, page_bytes},
        residency::{Presence, Residency},
        uring::Uring,
    },
    nvme::{dma::HostMemory, soft::Shape, spec::Status},
};

/// Files that are served as one drive.
pub struct Joined {
    pub(super) layout: Layout,
    pub(super) writable: bool,
    pub(super) page_cache: PageCache,
    /// What commands copy from and to, unless too many files are mapped.
    pub(super) mapped: Option<Mapped>,
    /// What GPUs read in place. A SIGBUS puts zeros into the other, and so it cannot serve for both.
    in_place: Arc<HostMemory>,
    /// For each file, whether `mincore` says truly what is cached.
    pub(super) has_mincore: Vec<bool>,
    /// A file of which nothing says that.
    hidden: Option<usize>,
    is_in_memory: bool,
    pub(super) residency: Residency,
    /// What direct reads must be aligned to, if io_uring and `O_DIRECT` both work.
    pub(super) direct_alignment: Option<u64>,
    pub(super) pool: Pool,
    pub(super) descriptors: Descriptors,
    changes: Mutex<Changes>,
    /// Set as each write command starts.
    pub(super) written: AtomicBool,
    /// The files that have had a write since their last sync.
    pub(super) unsynced: Mutex<BTreeSet<usize>>,
    /// Held through a sync, so that a second cannot end before the first has.
    syncing: Mutex<()>,
    /// Why no sync can succeed any more.
    pub(super) loss: OnceLock<Error>,
    /// The cause of the latest failure.
    pub(super) cause: Mutex<Option<Error>>,
}

/// Addresses for `bytes`, over which the files are then mapped.
fn reserve(bytes: u64) -> Result<MmapRaw> {
    let map = MmapOptions::new().len(bytes as usize).no_reserve_swap().map_anon();
    let map = map.and_then(|map| map.make_read_only());
    Ok(map.map_err(|cause| Error::os("cannot map the files", cause))?.into())
}

fn map_over(map: &MmapRaw, file: &JoinedFile, backing: &Backing, writable: bool) -> Result<()> {
    let (start, bytes) = (map.as_ptr().wrapping_add(file.start as usize), file.end() - file.start);
    let (flags, descriptor) = (libc::MAP_SHARED | libc::MAP_FIXED, backing.file().as_raw_fd());
    let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
    // SAFETY: the range is inside `map`, which is ours, and from which nothing has borrowed yet.
    let mapped = unsafe {
        libc::mmap(
            start as _,
            bytes as usize,
            protection,
            flags,
            descriptor,
            file.bytes.start as i64,
        )
    };
    if mapped == libc::MAP_FAILED {
        return Err(Error::os(
            format!("cannot map {}", file.path.display()),
            io::Error::last_os_error(),
        )
        .with_help("each file takes two mappings, and vm.max_map_count is their limit"));
    }
    Ok(())
}

impl Joined {
    /// Also returns the drive's address of each part.
    pub fn open(
        parts: &[FilePart],
        writable: bool,
        page_cache: PageCache,
    ) -> Result<(Arc<Self>, Vec<u64>)> {
        let (layout, starts) = Layout::new(parts)?;
        let size = layout.bytes.max(page_bytes() as u64);
        let (maps, mut changes) = ([reserve(size)?, reserve(size)?], Changes::default());
        let (mut has_mincore, mut hidden, mut is_in_memory, mut direct_alignment) =
            (Vec::new(), None, true, None);
        for (number, file) in layout.files.iter().enumerate() {
            let backing = file.open(writable)?;
            if writable {
                backing.lock_while_mapped()?;
            }
            map_over(&maps[0], file, &backing, writable)?;
            map_over(&maps[1], file, &backing, false)?;
            changes.add(file, &backing)?;
            let probe = Probe::of(&backing);
            has_mincore.push(matches!(probe, Probe::Mincore | Probe::Always));
            hidden = hidden.or(matches!(probe, Probe::None).then_some(number));
            is_in_memory = is_in_memory && backing.is_in_memory();
            // A file that refuses what the first allows gets buffered calls.
            if number == 0 && Uring::probe(&backing).is_ok() {
                direct_alignment = Some(backing.direct_alignment());
            }
        }
        // A child's copy would keep the locks. Touching a file's last page must not read others in.
        for (map, advice) in [(0, Advice::DontFork), (1, Advice::DontFork), (0, Advice::Random)] {
            let _ = maps[map].advise(advice);
        }
        let [copied, in_place] = maps;
        let (descriptors, written, unsynced, syncing, loss, cause) = Default::default();
        let joined = Self {
            mapped: Mapped::over(copied, writable).ok(),
            in_place: Arc::new(HostMemory::from_map(in_place)),
            residency: Residency::new(size),
            pool: Pool::new(),
            changes: Mutex::new(changes),
            layout,
            writable,
            page_cache,
            has_mincore,
            hidden,
            is_in_memory,
            direct_alignment,
            descriptors,
            written,
            unsynced,
            syncing,
            loss,
            cause,
        };
        Ok((Arc::new(joined), starts))
    }

    /// The controller that serves them. Even with no bytes it has a page.
    pub fn shape(&self) -> Shape {
        Shape::new(self.in_place.bytes(), 9, self.writable)
    }

    /// An error if a file has been replaced or truncated, or saved again with another header.
    pub fn check(&self) -> Result<()> {
        self.with_changes(|changes| changes.check(&self.layout.files))
    }

    fn with_changes<T>(&self, ask: impl FnOnce(&mut Changes) -> T) -> T {
        let changes = &mut *self.changes.lock();
        changes.refresh(&self.layout.files);
        ask(changes)
    }

    /// The mapping for copies, if `bytes` of the file `number` are known to be cached.
    pub(super) fn cached(&self, number: usize, bytes: &Range<u64>) -> Option<&Mapped> {
        let map = self.mapped.as_ref().filter(|map| self.has_mincore[number] && map.is_intact())?;
        let presence =
            self.residency.classify(&Probe::Mincore, map, bytes.start, bytes.end - bytes.start);
        matches!(presence, Presence::Cached).then_some(map)
    }

    /// Keeps the cause of a command's failure on a file.
    pub(super) fn explain(&self, medium: &Medium, status: Status) {
        let in_file = |cause: Error| cause.context(medium.backing.path().display());
        *self.cause.lock() = medium.cause(status).map(in_file);
        medium.loss().map(|loss| self.loss.get_or_init(|| in_file(loss)));
    }

    /// Moves completed writes to stable storage. The mappings keep each inode in memory, so a new
    /// descriptor still learns of a failed writeback.
    pub(super) fn sync_files(&self) -> Status {
        let _syncing = self.syncing.lock();
        let mut unsynced = std::mem::take(&mut *self.unsynced.lock());
        let failure = loop {
            let Some(&number) = unsynced.first() else { break self.loss.get().cloned() };
            let medium = match self.layout.files[number].open(true) {
                Ok(backing) => Medium::new(Arc::new(backing)),
                Err(error) => break Some(error),
            };
            medium.sync().unwrap_or_else(|status| self.explain(&medium, status));
            unsynced.pop_first();
        };
        self.unsynced.lock().append(&mut unsynced);
        let Some(failure) = failure else { return Status::SUCCESS };
        *self.cause.lock() = Some(failure);
        Status::WRITE_FAULT
    }
}

impl Files for Joined {
    fn name(&self) -> String {
        match &self.layout.files[..] {
            [] => "the empty file".into(),
            [one] => one.path.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.path.display(), rest.len()),
        }
    }

    fn bytes(&self) -> u64 {
        self.layout.bytes
    }

    fn page_cache(&self) -> PageCache {
        self.page_cache
    }

    fn is_in_memory(&self) -> bool {
        self.is_in_memory
    }

    fn map(&self) -> Result<Arc<HostMemory>> {
        let Some(hidden) = self.hidden else { return Ok(self.in_place.clone()) };
        let name = self.layout.files[hidden].path.display();
        Err(error!(Unsupported, "the file system of {name} tells only its writers what is cached"))
    }

    fn each_file(&self, visit: &mut Visitor<'_>) -> Result<()> {
        let mut files = self.layout.files.iter();
        files.try_for_each(|file| visit(file.open(false)?.file(), file.bytes.clone(), file.start))
    }

    fn reader(&self) -> Reader<'_> {
        let mut open: Option<(usize, Backing)> = None;
        Box::new(move |offset, data| {
            let mut done = 0;
            for (number, bytes) in self.layout.pieces(offset..offset + data.len() as u64) {
                let (file, same) =
                    (&self.layout.files[number], open.take().filter(|it| it.0 == number));
                let (_, backing) =
                    open.insert(same.map_or_else(|| Ok((number, file.open(false)?)), Result::Ok)?);
                let (start, end) = ((bytes.start - offset) as usize, (bytes.end - offset) as usize);
                data[done..start].fill(0);
                backing.read_padded(file.offset_of(bytes.start), &mut data[start..end])?;
                done = end;
            }
            data[done..].fill(0);
            Ok(())
        })
    }

    fn is_cached(&self, start: *const u8, bytes: Range<u64>) -> bool {
        self.layout.pieces(bytes.clone()).all(|(number, piece)| {
            let (file, length) = (&self.layout.files[number], piece.end - piece.start);
            let start = start.wrapping_add((piece.start - bytes.start) as usize);
            if self.has_mincore[number] {
                return all_cached(start, length as usize).unwrap_or(false);
            }
            let finds =
                |backing| Probe::of(&backing).finds(start, file.offset_of(piece.start), length);
            file.open(false).is_ok_and(finds)
        })
    }

    fn version(&self) -> Option<FileVersion> {
        Some(self.with_changes(|changes| changes.version()))
    }

    fn strict_version(&self) -> Option<StrictVersion> {
        self.with_changes(|changes| changes.strict_version(&self.layout.files, self.layout.bytes))
    }

    fn settle(&self) {
        if !self.changes.lock().is_watching() {
            self.strict_version().inspect(|version| _ = version.settles());
        }
    }

    fn take_written(&self) -> bool {
        self.written.swap(false, Relaxed)
    }
}
