//! What a reader must know to take a rate for what it is, and rates that cannot be true.

use std::{ops::Range, time::Duration};

use nvm_gpu::{Result, error, internals::volume::Volume};

use super::{Report, Rw};
use crate::{progress::waiting, sample};

/// Real data has some blank blocks too.
const BLANK_SHARE: f64 = 0.25;
/// A file system knows what was written.
const UNWRITTEN_SHARE: f64 = 0.01;

impl Report {
    /// Adds the warnings that apply to a run over `blocks`, and fails one that beat its link.
    /// It samples the drive, and needs a free queue pair for that.
    pub fn judge(&mut self, drive: &Volume, blocks: Range<u64>, timeout: Duration) -> Result<()> {
        self.check_ceiling()?;
        let (emulated, reads) = (self.drive.starts_with("emu"), self.workload.rw != Rw::Write);
        if emulated {
            self.warnings.push(format!(
                "{} is not a drive: this rate is that of the queue and the emulator",
                self.drive
            ));
        } else if reads {
            // The run is sound even if a block outside it cannot be read.
            let share = || sample::blank_share(drive, blocks, timeout).unwrap_or(0.0);
            let blank = waiting("seeing how much of the range was written", share);
            let is_exact = drive.files().any(|file| !file.is_device());
            if blank >= if is_exact { UNWRITTEN_SHARE } else { BLANK_SHARE } {
                let what = "of the range seems never to have been written, and reading that touches no media";
                self.warnings
                    .push(format!("{:.0}% {what}; `nvm-ctl fill` writes it", 100.0 * blank));
            }
        }
        self.warnings
            .extend(self.throttled.then(|| "the drive slowed down to cool during the run".into()));
        Ok(())
    }

    fn check_ceiling(&self) -> Result<()> {
        // A link carries reads and writes at once, one each way.
        let directions = if self.workload.rw == Rw::Mixed { 2 } else { 1 };
        match self.pcie_bytes_per_second {
            Some(ceiling) if self.bytes_per_second > (directions * ceiling) as f64 => Err(error!(
                Mismatch,
                "the run moved more than the {:.2} GB/s that the PCIe link of {} carries, so some data cannot have moved",
                ceiling as f64 / 1e9,
                self.ctrl
            )
            .with_help("run with --verify, and look for IOMMU faults in dmesg")),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Measured, Workload};

    #[test]
    fn a_rate_above_the_link_fails() {
        let check = |rw, gigabytes: u64, ceiling| {
            let measured = Measured {
                bytes: gigabytes * 1_000_000_000,
                elapsed: Duration::from_secs(1),
                ..Measured::default()
            };
            let workload = Workload {
                rw,
                random: false,
                threads: 1,
                inflight: 1,
                io_size: 512,
                queues: None,
                depth: None,
            };
            Report { pcie_bytes_per_second: ceiling, ..Report::new(measured, workload, None) }
                .check_ceiling()
        };
        let gen4 = Some(7_877_000_000);
        assert!(check(Rw::Read, 7, gen4).is_ok() && check(Rw::Mixed, 15, gen4).is_ok());
        assert!(check(Rw::Read, 1000, None).is_ok());
        assert!(
            check(Rw::Read, 8, gen4).unwrap_err().message().contains("more than the 7.88 GB/s")
        );
        assert!(check(Rw::Mixed, 16, gen4).is_err());
    }
}
