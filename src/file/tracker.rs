//! The one way in which a change of a file is noticed.
//!
//! No single sign of Linux's is enough. A file's times move as a write call begins, but not for a store
//! to a mapped page that is dirty already. inotify tells of a write call as it ends, and of a mapping only
//! as it is opened and closed. A lease tells whether a writer is there now. So each call takes these steps:
//!
//! 1. It takes inotify's events, and examines the files that have had any.
//! 2. It examines the files that no event would tell of: those that have a writer or no watch, and
//!    those that we have stored to.
//! 3. It examines one more file in turn, in case an event was merged or lost. For one file, that is all.
//!
//! Examining a file compares its stamp, and takes a lease again if someone may have opened or closed it.

use std::{collections::BTreeSet, mem};

use parking_lot::Mutex;

use super::{
    OpenFile, Stability, Version,
    descriptors::Descriptors,
    health::WritesInFlight,
    lease::{self, Writers},
    mappings::Mappings,
    open::FileSystem,
    stamp::Stamp,
    watch::{Events, Watches},
};
use crate::{Result, error};

/// What was last seen of one file.
struct Seen {
    stamp: Stamp,
    file_system: FileSystem,
    is_watched: bool,
    writers: Writers,
    /// Whether a lease can tell who writes the file.
    may_lease: bool,
    /// Whether someone else may have the file open: from before the set was opened, or since.
    may_be_open: bool,
    /// Whether the file's dirty pages have been written out since it last changed. That write-protects
    /// them in every mapping, so the next store moves the file's times.
    is_write_protected: bool,
    /// Whether the file is of a large set, and can no longer be found by its name.
    has_lost_name: bool,
    stability: Stability,
}

/// What one look at a file has found.
#[derive(Debug, Default, PartialEq, Eq)]
struct Findings {
    /// The file was written, by us or by someone else.
    was_written: bool,
    /// The file has another length, which none of our writes gives it.
    was_resized: bool,
    /// Someone else has had a chance to write the file that leaves no other trace.
    is_in_doubt: bool,
}

impl Seen {
    /// What it means that the file now has `stamp`, and has had `events`.
    fn compare(&self, stamp: &Stamp, events: &Events) -> Findings {
        // Without a watch, a write whose mtime was set back looks like a `chmod`. A rename over the file
        // moves the ctime too, but takes a link.
        let only_ctime_tells = !self.is_watched && stamp.links == self.stamp.links;
        Findings {
            was_written: events.was_modified || stamp.modified != self.stamp.modified,
            was_resized: stamp.bytes != self.stamp.bytes,
            is_in_doubt: events.writer_has_closed
                || only_ctime_tells
                    && stamp.changed != self.stamp.changed
                    && stamp.modified == self.stamp.modified,
        }
    }

    fn stability(&self, is_writing: bool) -> Stability {
        match self.writers {
            Writers::Some => Stability::Unstable,
            Writers::None if self.is_watched => Stability::Stable,
            // Beside our own writes, and within a tick of the last, the file's times say nothing.
            _ if is_writing || !self.stamp.is_settled() => Stability::Unstable,
            _ if self.has_lost_name => Stability::Unstable,
            _ if self.file_system == FileSystem::Memory => Stability::MissesStores,
            _ => Stability::Stable,
        }
    }
}

/// The set whose files are examined.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub descriptors: &'a Descriptors,
    pub mappings: Option<&'a Mappings>,
    pub write_jobs: &'a WritesInFlight,
    /// The numbers of the files that we have stored to, and have not examined since.
    pub stored: &'a Mutex<BTreeSet<usize>>,
    /// Writes out the dirty pages of a file with this number.
    pub write_out: &'a dyn Fn(usize),
}

pub struct Tracker {
    files: Vec<Seen>,
    watches: Watches,
    version: Version,
    /// The files that the next call examines, whatever inotify says.
    suspects: BTreeSet<usize>,
    /// The files whose length and headers must be checked.
    unverified: BTreeSet<usize>,
    /// How many files have each stability.
    stabilities: [usize; 3],
    /// The file that step 3 examines next.
    turn: usize,
    /// How many of our own writes are under way.
    own_writes: u32,
    /// The write jobs' idle mark as the first of those began.
    idle_mark: Option<u64>,
    /// Whether a write that its caller has given up on may have landed since the last refresh, or may yet.
    has_late_writes: bool,
    /// How many caches and sets of pins depend on the version, which makes it worth more work.
    dependants: u32,
}

impl Tracker {
    pub fn new() -> Self {
        Self {
            files: Vec::new(),
            watches: Watches::new(),
            version: Version::default(),
            suspects: BTreeSet::new(),
            unverified: BTreeSet::new(),
            stabilities: [0; 3],
            turn: 0,
            own_writes: 0,
            idle_mark: None,
            has_late_writes: false,
            dependants: 0,
        }
    }

    /// Records the next file of the set as it is now. A block device shows no changes, and is left out.
    pub fn add(&mut self, descriptors: &Descriptors, file: &OpenFile) {
        let (number, file_system) = (self.files.len(), file.file_system());
        // The watch comes first, so that no change falls between the stamp and the events.
        let is_watched = file_system != FileSystem::Other && self.watches.add(number, file);
        let Some(found) = file.file().metadata().ok().filter(|_| !file.is_device()) else { return };
        let is_large = descriptors.held().is_empty();
        if is_large {
            self.watches.deliver_in_background();
        }
        let first = lease::other_writers(file);
        // A large set opens its files again and again, and a later write lease would count each time.
        let writers = if descriptors.mode.writable && is_large { Writers::Unknown } else { first };
        self.files.push(Seen {
            stamp: found.into(),
            file_system,
            is_watched,
            writers,
            may_lease: writers != Writers::Unknown,
            may_be_open: first != Writers::None,
            is_write_protected: false,
            has_lost_name: false,
            stability: Stability::Stable,
        });
        self.stabilities[Stability::Stable as usize] += 1;
        self.unverified.insert(number);
        self.judge(descriptors, number);
    }

    /// Takes the steps at the top of this file, and returns the version.
    pub fn refresh(&mut self, subject: Subject) -> Version {
        // The jobs are checked before the files, so that a late write which has ended shows in the steps below.
        let is_still_late = self.has_late_writes && subject.write_jobs.idle_mark().is_none();
        let mut inbox = self.watches.take();
        if inbox.has_overflowed {
            self.version.changes += 1;
            // A header or a lease takes an open, and a large set's opens are events for all its other readers.
            let is_small = !subject.descriptors.held().is_empty();
            if is_small {
                self.unverified.extend(0..self.files.len());
            }
            let needs_lease = self.dependants > 0 || is_small;
            for number in 0..self.files.len() {
                inbox.events.entry(number).or_default().opens = needs_lease.into();
            }
        }
        let mut numbers = mem::take(&mut self.suspects);
        numbers.extend(inbox.events.keys());
        // Once our write has ended, the times that it has moved would look like someone else's doing.
        numbers.append(&mut subject.stored.lock());
        if !self.files.is_empty() {
            self.turn = (self.turn + 1) % self.files.len();
            numbers.insert(self.turn);
        }
        for number in numbers {
            self.examine(subject, number, inbox.events.get(&number).copied());
        }
        self.has_late_writes = is_still_late;
        self.version.stability = match self.stabilities {
            // A large set's files are examined in turn, so its own writes must count for all of them.
            _ if self.own_writes > 0 && subject.descriptors.held().is_empty() => {
                Stability::Unstable
            }
            [_, 0, 0] => Stability::Stable,
            [_, _, 0] => Stability::MissesStores,
            _ => Stability::Unstable,
        };
        self.version
    }

    /// Asks who writes the file `number` now, and adds the events until then to `events`.
    fn ask_for_writers(&self, subject: Subject, number: usize, events: &mut Events) -> Writers {
        let Ok(file) = subject.descriptors.open(number) else { return Writers::Unknown };
        loop {
            // The lease speaks for every open before this, our own too.
            let before = self.watches.take_of(number);
            let writers = lease::other_writers(&file);
            // A writer that the lease has not met may have left just before it.
            let after = self.watches.take_of(number);
            events.was_modified |= before.was_modified || after.was_modified;
            events.writer_has_closed |= before.writer_has_closed || after.writer_has_closed;
            if after.opens <= 0 || writers != Writers::None {
                return writers;
            }
        }
    }

    fn examine(&mut self, subject: Subject, number: usize, events: Option<Events>) {
        let Subject { descriptors, mappings, write_jobs, write_out, .. } = subject;
        let (seen, is_held) = (&self.files[number], !descriptors.held().is_empty());
        // A lease of a large set's file takes an open, which is an event for its other readers. So a reader
        // that has come and gone is no cause for one, or two readers would keep each other busy.
        let may_have_new_user = events.is_some_and(|events| is_held || events.opens > 0);
        let is_blind = !seen.is_watched && self.dependants > 0;
        let needs_lease =
            seen.may_lease && (may_have_new_user || is_blind || seen.writers != Writers::None);
        let mut events = events.unwrap_or_default();
        let writers = if needs_lease {
            self.ask_for_writers(subject, number, &mut events)
        } else {
            seen.writers
        };
        let stamp = Stamp::of(descriptors, number, self.dependants > 0);
        let (has_lost_name, stamp) = (stamp.is_none(), stamp.unwrap_or(seen.stamp));
        if descriptors.mode.writable && !is_held && !has_lost_name {
            // The writers that close a large set's files are mostly our own.
            events.writer_has_closed = false;
        }
        let mut found = seen.compare(&stamp, &events);
        // Beside our own write lease, the newcomer is more likely a reader.
        found.is_in_doubt |=
            writers == Writers::Some && seen.writers != Writers::Some && !descriptors.mode.writable;
        let has_changed = found != Findings::default();
        // A file that has lost its name cannot be opened, so checking its header would fail the call.
        // Such a file is checked only after a sign of a write.
        if has_changed || seen.stability == Stability::Unstable && !has_lost_name {
            self.unverified.insert(number);
        }
        self.count(&found, write_jobs);

        let seen = &mut self.files[number];
        (seen.stamp, seen.writers, seen.has_lost_name) = (stamp, writers, has_lost_name);
        seen.may_be_open |= events.opens > 0;
        seen.is_write_protected &= !has_changed;
        let mapping_may_be_old =
            matches!(seen.file_system, FileSystem::Overlay | FileSystem::Other);
        if has_changed && mapping_may_be_old && !descriptors.mode.writable {
            map_again(descriptors, mappings, number);
        }
        self.judge(descriptors, number);
        let seen = &mut self.files[number];
        let relies_on_times =
            seen.writers == Writers::Unknown && seen.stability == Stability::Stable;
        if relies_on_times
            && self.dependants > 0
            && !mem::replace(&mut seen.is_write_protected, true)
        {
            write_out(number);
        }
    }

    fn count(&mut self, found: &Findings, write_jobs: &WritesInFlight) {
        // A launch that could write, but has not, explains no change.
        let has_written = self.idle_mark.is_none() || self.idle_mark != write_jobs.idle_mark();
        let is_own = self.own_writes > 0 && has_written;
        let is_unexplained = found.was_written && !is_own;
        // A late write of ours makes copies old, but is no reason to give up an array's dirty lines.
        let is_rewritten = found.was_resized || is_unexplained && !self.has_late_writes;
        self.version.own_writes += u64::from(found.was_written && is_own);
        self.version.rewrites += u64::from(is_rewritten);
        self.version.changes += u64::from(is_rewritten || is_unexplained || found.is_in_doubt);
    }

    /// Sets the stability of the file `number`, and whether the next call must examine it.
    fn judge(&mut self, descriptors: &Descriptors, number: usize) {
        let seen = &mut self.files[number];
        self.stabilities[seen.stability as usize] -= 1;
        seen.stability = seen.stability(self.own_writes > 0);
        self.stabilities[seen.stability as usize] += 1;
        // Of a large set, a file that no lease can vouch for is left to its turn, unless copies are at stake.
        let is_worth_a_look =
            !descriptors.held().is_empty() || seen.may_be_open && self.dependants > 0;
        if !seen.is_watched
            || seen.stability == Stability::Unstable
            || seen.writers == Writers::Unknown && is_worth_a_look
        {
            self.suspects.insert(number);
        }
    }

    /// After `refresh`: an error if a joined file has been truncated, or has another header.
    pub fn verify(&mut self, descriptors: &Descriptors) -> Result<()> {
        if !descriptors.layout.is_joined {
            return Ok(());
        }
        while let Some(&number) = self.unverified.first() {
            let (placement, seen) = (&descriptors.layout.files[number], &self.files[number]);
            let name = placement.path.display().to_string();
            if seen.stamp.bytes < placement.length {
                let (now, then) = (seen.stamp.bytes, placement.length);
                return Err(error!(
                    Invalid,
                    "{name} is now {now} bytes, and was {then} when it was opened"
                )
                .with_help("open the files again"));
            }
            for header in &placement.headers {
                let file = descriptors.open(number)?;
                header.check(&name, |offset, data| file.read_padded(offset, data))?;
            }
            self.unverified.pop_first();
        }
        Ok(())
    }

    /// Whether a file is unstable only because its times are from the clock's current tick.
    pub fn waits_for_tick(&self) -> bool {
        let waits = |seen: &Seen| {
            seen.stability == Stability::Unstable
                && seen.writers != Writers::Some
                && !seen.has_lost_name
        };
        self.own_writes == 0 && self.suspects.iter().any(|&number| waits(&self.files[number]))
    }

    pub fn has_shrunk(&self, descriptors: &Descriptors) -> bool {
        self.files
            .iter()
            .zip(&descriptors.layout.files)
            .any(|(seen, file)| seen.stamp.bytes < file.length)
    }

    /// Until `end_write`, what is written to the files is taken for our own. Where someone else could be
    /// writing too, the version is unstable meanwhile.
    pub fn begin_write(&mut self, subject: Subject) {
        if self.own_writes == 0 {
            self.idle_mark = subject.write_jobs.idle_mark();
        }
        self.refresh(subject);
        self.own_writes += 1;
    }

    pub fn end_write(&mut self, subject: Subject) {
        let leaves_jobs = self.own_writes == 1 && subject.write_jobs.idle_mark().is_none();
        self.refresh(subject);
        self.own_writes -= 1;
        self.has_late_writes |= leaves_jobs;
    }

    /// Records that one more cache depends on the version.
    pub fn add_dependant(&mut self) {
        self.dependants += 1;
        if self.dependants == 1 {
            let is_unsure = |&number: &usize| self.files[number].writers == Writers::Unknown;
            self.suspects.extend((0..self.files.len()).filter(is_unsure).collect::<Vec<_>>());
        }
    }

    pub fn remove_dependant(&mut self) {
        self.dependants -= 1;
    }
}

/// Makes the mappings show the file `number` as it is now. On overlayfs they would go on showing the
/// lower file, and a network file system drops its cached pages only as a file is mapped or read.
fn map_again(descriptors: &Descriptors, mappings: Option<&Mappings>, number: usize) {
    let Some(mappings) = mappings else { return };
    let mapped = descriptors.open(number).ok().and_then(|file| {
        mappings.map(&descriptors.layout.files[number], &file.reopen(0).ok()?).ok()
    });
    if mapped.is_none() {
        mappings.retire();
    }
}
