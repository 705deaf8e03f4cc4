//! One pass over a range of a drive's bytes, a piece at a time.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Result,
    internals::{
        units::Bytes,
        volume::{HostIo, Volume},
    },
};
use serde_json::{Value, json};

use crate::{
    ctl::drive_flags::DataFlags,
    guard, process,
    progress::{Progress, waiting},
    stderr::say,
};

const PIECE_BYTES: u64 = 8 << 20;

pub struct Job<'a> {
    drive: &'a Volume,
    bytes: Range<u64>,
    timeout: Duration,
    started: Instant,
}

impl<'a> Job<'a> {
    /// Over `length` bytes from the flags' offset, or to the end of the drive.
    pub fn new(flags: &DataFlags, drive: &'a Volume, length: Option<u64>) -> Result<Self> {
        let length = length.unwrap_or(drive.bytes().saturating_sub(flags.offset).max(1));
        drive.check_bytes(flags.offset, length)?;
        Ok(Self {
            drive,
            bytes: flags.offset..flags.offset + length,
            timeout: flags.timeout,
            started: Instant::now(),
        })
    }

    /// Pieces end on multiples of their size, so only the range's own ends can be inside a block.
    fn each_piece(
        &self,
        what: &str,
        mut visit: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let Range { start, end } = self.bytes;
        let (progress, mut piece, mut at) =
            (Progress::new(what, Some(end - start), None), Vec::new(), start);
        while at < end {
            let next = end.min((at / PIECE_BYTES + 1) * PIECE_BYTES);
            piece.resize((next - at) as usize, 0);
            process::check_interrupt()?;
            visit(at, &mut piece)?;
            at = next;
            progress.show(at - start, Duration::ZERO);
        }
        Ok(())
    }

    /// Gives `take` each piece with its offset.
    pub fn read(self, what: &str, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<Self> {
        let mut stream = HostIo::new(self.drive, self.timeout)?;
        stream.poison = true;
        self.each_piece(what, |at, piece| stream.read(at, piece).and_then(|()| take(at, piece)))?;
        Ok(self)
    }

    /// Has `make` fill each piece. On success, all of them are on stable storage.
    pub fn write(
        self,
        what: &str,
        force: bool,
        mut make: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let block = self.drive.block_bytes();
        guard::allow_writing(
            self.drive,
            self.bytes.start / block..self.bytes.end.div_ceil(block),
            force,
            self.timeout,
        )?;
        let (mut stream, mut written) = (HostIo::new(self.drive, self.timeout)?, 0);
        let result = self.each_piece(what, |at, piece| {
            make(at, piece).and_then(|()| stream.write(at, piece))?;
            written += piece.len();
            Ok(())
        });
        let whole = self.bytes.end - self.bytes.start;
        result
            .map_err(|error| error.context(format!("stopped after {written} of {whole} bytes")))?;
        waiting("flushing", || stream.flush())?;
        drop(stream);
        waiting("shutting the drive down", || self.drive.shut_down())?;
        Ok(self)
    }

    /// The JSON object. The text goes to stderr here, since stdout may be the output.
    pub fn report(&self, did: &str, verified: bool) -> (Value, String) {
        let (offset, bytes, seconds) = (
            self.bytes.start,
            self.bytes.end - self.bytes.start,
            self.started.elapsed().as_secs_f64(),
        );
        let (name, kind) = (self.drive.name(), self.drive.kind().to_string());
        say(format_args!(
            "{did} {bytes} bytes ({}) from byte {offset} of {name} in {seconds:.2} s",
            Bytes(bytes)
        ));
        let mut object = json!({ "drive": kind, "offset": offset, "bytes": bytes, "seconds": seconds, "verified": verified });
        if let Some(striping) = self.drive.striping() {
            let mut members = Vec::new();
            for (number, member) in self.drive.members().iter().enumerate() {
                let (name, share) = (member.namespace.name(), striping.share(number, &self.bytes));
                let (bytes, rate) =
                    (share.end - share.start, (share.end - share.start) as f64 / seconds);
                say(format_args!("  {name}: {}, {:.3} MB/s", Bytes(bytes), rate / 1e6));
                members.push(json!({ "ctrl": name, "bytes": bytes, "bytes_per_second": rate }));
            }
            object["members"] = members.into();
        }
        (object, String::new())
    }
}
