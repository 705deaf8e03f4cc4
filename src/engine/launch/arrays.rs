//! The arrays of a set of queues: making them, writing their lines back, and closing them.

use super::{LaunchState, line_lists::LineLists};
use crate::{
    ErrorKind, Result,
    engine::{
        array::{
            cache::{ArrayShape, Cache},
            sweep::{Sweep, Sweeper},
            sys,
        },
        coherence::WriteBack,
        failure,
    },
    error, wait,
};

impl LaunchState {
    /// Makes an array. `write_back` turns its serial number into a way to call [`Self::write_back`].
    pub fn create_array(
        &mut self,
        shape: &ArrayShape,
        write_back: impl FnOnce(u32) -> WriteBack,
    ) -> Result<sys::nvm_array> {
        self.require_no_launch("make")?;
        let exhausted = || error!(Unsupported, "these queues have made 2^32 arrays");
        let serial = self.last_serial.checked_add(1).ok_or_else(exhausted)?;
        let write_back = shape.writable.then(|| write_back(serial));
        let cache = Cache::new(&self.queues, &self.coherence, shape, serial, write_back)?;
        if self.sweeper.is_none() {
            self.sweeper = Some(Sweeper::load(&self.queues)?);
        }
        if let (Some(source), Some(sweeper), None) =
            (&self.list_source, &self.sweeper, &self.line_lists)
            && shape.writable
        {
            self.line_lists = Some(LineLists::new(source, self.queues.device(), sweeper)?);
        }
        self.last_serial = serial;
        Ok(self.arrays.entry(serial).or_insert(cache).descriptor())
    }

    pub fn array(&self, serial: u32) -> Result<&Cache> {
        self.arrays.get(&serial).ok_or_else(|| error!(Usage, "the array is closed"))
    }

    /// Writes an array's dirty lines back, and flushes the drive. It fails if any write-back has failed
    /// since the last flush, even when this one then writes that line, or if any other write to the drive
    /// has failed and no call has said so.
    pub fn flush(&mut self, serial: u32) -> Result<()> {
        self.require_no_launch("flush")?;
        let written = self.write_lines(serial, true);
        written.and(self.array(serial)?.take_failed_write())?;
        self.coherence.failed_writes.take()
    }

    /// Writes an array's dirty lines back, if it is still open, for a read that passes it by.
    pub fn write_back(&mut self, serial: u32) -> Result<()> {
        let Some(cache) = self.arrays.get(&serial).filter(|cache| cache.may_be_dirty) else {
            return Ok(());
        };
        if !self.in_launch() {
            return self.write_lines(serial, false);
        }
        if cache.dirty_lines()? == 0 {
            return Ok(());
        }
        Err(error!(
            Usage,
            "cannot read bytes that a writable array has changed while its queues are in a launch"
        )
        .with_help("end the launch first"))
    }

    fn write_lines(&mut self, serial: u32, flush: bool) -> Result<()> {
        self.settle();
        let cache = self.array(serial)?;
        if !cache.is_writable() {
            return Ok(());
        }
        self.coherence.refresh_unverified()?;
        // Over a file that has been rewritten, the lines would undo someone else's writes.
        if let Err(error) = cache.registration.check()
            && cache.dirty_lines()? > 0
        {
            return Err(error);
        }
        let mut sweeps = Vec::new();
        if !self.write_by_list(cache)? {
            sweeps = Sweep::write_back(cache, &self.queues, self.list_source.is_some())?;
        }
        sweeps.extend(flush.then(|| Sweep::flush(cache)));
        if !sweeps.is_empty() {
            self.begin_own()?;
            self.end_with(None, &sweeps, None)?;
        }
        let has_graphs = self.timeline.has_graphs();
        self.arrays.entry(serial).and_modify(|cache| cache.may_be_dirty = has_graphs);
        Ok(())
    }

    /// Writes the dirty lines of `cache` by list if it can, and returns whether none is left for commands.
    fn write_by_list(&self, cache: &Cache) -> Result<bool> {
        // A replay may use the array at any time, and only a command locks its line.
        let lists = self.line_lists.as_ref().filter(|_| !self.timeline.has_graphs());
        let (Some(lists), Some(sweeper)) = (lists, &self.sweeper) else { return Ok(false) };
        // The launch's guard waits for stuck writes, and keeps ours from passing for another program's.
        let launch = self.prepare_launch(true)?;
        match lists.write_back(cache, sweeper, launch.version) {
            Ok(()) => Ok(true),
            Err(error) if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Aborted) => {
                Err(error)
            }
            // A batch stops at its first failure. Commands get all other lines through, and meet the same cause.
            Err(_) => Ok(false),
        }
    }

    /// Flushes an array for the last time. An error starts with `occasion`, and says how much was lost.
    pub(super) fn flush_for_good(&mut self, serial: u32, occasion: &str) -> Result<()> {
        wait::uninterrupted(|| self.write_lines(serial, true)).map_err(|error| {
            error.context(match self.array(serial).and_then(Cache::dirty_lines) {
                Ok(1) => format!("{occasion} with 1 dirty line, which is lost"),
                Ok(lines @ 2..) => format!("{occasion} with {lines} dirty lines, which are lost"),
                _ => format!("{occasion}, and its writes may be lost"),
            })
        })
    }

    /// Flushes an array, and frees it even if that fails. During a launch it does neither.
    pub fn close_array(&mut self, serial: u32) -> Result<()> {
        if !self.arrays.contains_key(&serial) {
            return Ok(());
        }
        self.require_no_launch("close")?;
        let flushed = self.flush_for_good(serial, "an array was closed");
        let cache = self.arrays.remove(&serial);
        if self.has_unchecked {
            self.closed_arrays.extend(cache);
        }
        flushed
    }

    /// Closes an array, now or after the launch, for a caller that cannot take a result.
    pub fn drop_array(&mut self, serial: u32) {
        if let Some(launch) = &mut self.launch {
            launch.dropped.push(serial);
        } else if let Err(error) = self.close_array(serial) {
            failure::print(&error);
        }
    }

    fn require_no_launch(&self, verb: &str) -> Result<()> {
        if self.in_launch() {
            return Err(error!(Usage, "cannot {verb} an array while its queues are in a launch"));
        }
        Ok(())
    }
}
