//! Telling whether any of many files has changed.
//!
//! Each call on the drive asks. At first that takes a `stat` of every file. Once those have cost as
//! much as it does, inotify names the files to look at, if it can see all their writers.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
};

use nix::{
    errno::Errno,
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor},
        statfs::{self, FsType},
    },
};
use sha2::{Digest, Sha256};

use super::layout::JoinedFile;
use crate::{
    Error, Result, error,
    file::{Backing, FileVersion, StrictVersion},
};

/// Fewer files are not worth one of a user's 128 inotify instances.
const LEAST_WATCHED: usize = 5;
/// This many calls of `stat` take about as long as closing an instance does.
const STATS_BEFORE_WATCHING: usize = 4096;
/// Only this machine's kernel writes these, so inotify misses nothing.
const LOCAL: [FsType; 6] = [
    statfs::EXT4_SUPER_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    statfs::BTRFS_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
];

/// What was last seen of one file.
struct Seen {
    version: StrictVersion,
    header: [u8; 32],
}

struct Watcher {
    inotify: Inotify,
    files: HashMap<WatchDescriptor, usize>,
}

impl Watcher {
    fn new(files: &[JoinedFile]) -> Option<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok()?;
        let events =
            AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_MOVE_SELF;
        let watch = |(number, file): (usize, &JoinedFile)| {
            statfs::statfs(&file.path).ok().filter(|it| LOCAL.contains(&it.filesystem_type()))?;
            Some((inotify.add_watch(&file.path, events).ok()?, number))
        };
        let files = files.iter().enumerate().map(watch).collect::<Option<_>>()?;
        Some(Self { inotify, files })
    }

    /// The files that have had an event, or none if events were lost. It counts writes in `rewrites`.
    fn touched(&self, rewrites: &mut u64) -> Option<BTreeSet<usize>> {
        let mut touched = Some(BTreeSet::new());
        loop {
            let events = match self.inotify.read_events() {
                Ok(events) => events,
                Err(error) => return touched.filter(|_| error == Errno::EAGAIN),
            };
            for event in events {
                *rewrites += u64::from(event.mask.contains(AddWatchFlags::IN_MODIFY));
                touched = touched.zip(self.files.get(&event.wd)).map(|(mut all, &number)| {
                    all.insert(number);
                    all
                });
            }
        }
    }
}

#[derive(Default)]
pub struct Changes {
    seen: Vec<Seen>,
    /// The files whose header must be compared again.
    unverified: BTreeSet<usize>,
    /// How often any file was found changed, and how often in its length or its mtime.
    changes: u64,
    rewrites: u64,
    /// A hash of the files and their versions when they were joined.
    identity: DefaultHasher,
    latest: Option<StrictVersion>,
    /// Why the drive no longer has the bytes that were joined.
    damage: Option<Error>,
    stats: usize,
    /// `Some(None)` if there can be none.
    watcher: Option<Option<Watcher>>,
}

fn digest(file: &JoinedFile, backing: &Backing) -> Result<[u8; 32]> {
    let (mut hasher, mut part) = (Sha256::new(), Vec::new());
    for offset in file.header.clone().step_by(1 << 20) {
        part.resize((file.header.end - offset).min(1 << 20) as usize, 0);
        backing.read_padded(offset, &mut part)?;
        hasher.update(&part);
    }
    Ok(hasher.finalize().into())
}

impl Changes {
    /// Records the next file as it is now.
    pub fn add(&mut self, file: &JoinedFile, backing: &Backing) -> Result<()> {
        let version = backing.strict_version().ok_or_else(|| file.replaced())?;
        (version, &file.bytes).hash(&mut self.identity);
        self.unverified.extend((!version.is_settled()).then_some(self.seen.len()));
        self.latest = self.latest.into_iter().chain([version]).max_by_key(|it| it.changed);
        self.seen.push(Seen { version, header: digest(file, backing)? });
        Ok(())
    }

    /// Looks at the files that may have changed.
    pub fn refresh(&mut self, files: &[JoinedFile]) {
        let touched = self.watcher.iter().flatten().next().map(|it| it.touched(&mut self.rewrites));
        // An event comes as a write ends, and its time may be one that was seen as it began.
        let has_events =
            touched.as_ref().is_some_and(|it| it.as_ref().is_none_or(|it| !it.is_empty()));
        self.changes += u64::from(has_events);
        if let Some(touched) = touched.flatten() {
            self.unverified.extend(&touched);
            return touched.into_iter().for_each(|number| self.compare(number, &files[number]));
        }
        self.stats += files.len();
        if files.len() >= LEAST_WATCHED && self.stats > STATS_BEFORE_WATCHING {
            self.watcher.get_or_insert_with(|| Watcher::new(files));
        }
        files.iter().enumerate().for_each(|(number, file)| self.compare(number, file));
    }

    fn compare(&mut self, number: usize, file: &JoinedFile) {
        let found =
            fs::metadata(&file.path).ok().filter(|it| (it.dev(), it.ino()) == file.identity);
        let Some(version) = found.as_ref().map(StrictVersion::of) else {
            self.damage.get_or_insert_with(|| file.replaced());
            return;
        };
        let before = std::mem::replace(&mut self.seen[number].version, version);
        if before != version {
            self.changes += 1;
            self.rewrites +=
                u64::from((before.bytes, before.modified) != (version.bytes, version.modified));
            self.latest = self.latest.into_iter().chain([version]).max_by_key(|it| it.changed);
            self.unverified.insert(number);
        }
    }

    /// After `refresh`: an error if a file has been replaced or truncated, or has another header.
    pub fn check(&mut self, files: &[JoinedFile]) -> Result<()> {
        self.damage.clone().map_or(Ok(()), Err)?;
        for number in self.unverified.clone() {
            let (file, Seen { version, header }) = (&files[number], &self.seen[number]);
            let (name, is_settled) = (file.path.display(), version.is_settled());
            let why = if version.bytes < file.length {
                format!(
                    "is now {} bytes, and was {} when it was opened",
                    version.bytes, file.length
                )
            } else if !file.header.is_empty() && digest(file, &file.open(false)?)? != *header {
                "has been saved again, with another header".into()
            } else {
                // Until then another write could leave the same time.
                if is_settled {
                    self.unverified.remove(&number);
                }
                continue;
            };
            return Err(error!(Invalid, "{name} {why}").with_help("open the files again"));
        }
        Ok(())
    }

    /// Whether a write is noticed even if it leaves a file's times as they are.
    pub fn is_watching(&self) -> bool {
        matches!(self.watcher, Some(Some(_)))
    }

    pub fn version(&self) -> FileVersion {
        FileVersion::counted(self.rewrites)
    }

    /// For a drive of `bytes`. It says 0 while a file is too short.
    pub fn strict_version(&self, files: &[JoinedFile], bytes: u64) -> Option<StrictVersion> {
        let is_short = |&number: &usize| self.seen[number].version.bytes < files[number].length;
        let bytes = if self.unverified.iter().any(is_short) { 0 } else { bytes };
        let identity = (self.identity.finish(), self.changes);
        self.latest.map(|latest| StrictVersion { identity, bytes, ..latest })
    }
}
