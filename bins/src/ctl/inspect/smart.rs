//! `nvm-ctl smart`.

use clap::Args;
use nvm_gpu::{
    Result,
    internals::{
        spec::log::{self, Health},
        transport::DriveKind,
        units::Bytes,
    },
};
use serde_json::json;

use super::fields::{Field, decode, table};
use crate::ctl::drive_flags::DriveFlags;

#[rustfmt::skip]
const FIELDS: &[Field] = &[
    ("critical_warning", 0, 1), ("temperature", 1, 2), ("avail_spare", 3, 1), ("spare_thresh", 4, 1),
    ("percent_used", 5, 1), ("data_units_read", 32, 16), ("data_units_written", 48, 16),
    ("host_read_commands", 64, 16), ("host_write_commands", 80, 16), ("controller_busy_time", 96, 16),
    ("power_cycles", 112, 16), ("power_on_hours", 128, 16), ("unsafe_shutdowns", 144, 16),
    ("media_errors", 160, 16), ("num_err_log_entries", 176, 16), ("warning_temp_time", 192, 4),
    ("critical_comp_time", 196, 4), ("thm_temp1_trans_count", 216, 4),
    ("thm_temp2_trans_count", 220, 4), ("thm_temp1_total_time", 224, 4), ("thm_temp2_total_time", 228, 4),
];

/// What each bit of the critical warning means.
const WARNINGS: [&str; 6] = [
    "few spare blocks are left",
    "it is too hot or too cold",
    "its media are no longer reliable",
    "it has become read-only",
    "its cache has no backup power",
    "its persistent memory is unreliable",
];

/// A data unit is a thousand blocks of 512 bytes.
const DATA_UNIT: u64 = 512_000;

#[derive(Args)]
pub struct Smart {
    #[command(flatten)]
    drive: DriveFlags,
}

impl Smart {
    pub fn run(&self) -> Result<()> {
        self.drive.report(|| {
            let drive = self.drive.open_controller()?;
            let (page, kind) =
                (drive.log(log::HEALTH, log::HEALTH_BYTES)?, drive.transport().kind());
            let (fields, health) = (decode(&page, FIELDS), Health::decode(&page));
            let data = |key: &str| {
                Bytes(fields[key].as_u64().unwrap_or(u64::MAX).saturating_mul(DATA_UNIT))
            };
            let warnings: Vec<_> = (0..)
                .zip(WARNINGS)
                .filter(|(bit, _)| page[0] >> bit & 1 == 1)
                .map(|(_, text)| text)
                .collect();
            let rows = [
                (
                    "Critical warnings",
                    if page[0] == 0 {
                        "none".into()
                    } else {
                        format!("{:#x}: {}", page[0], warnings.join("; "))
                    },
                ),
                (
                    "Temperature",
                    health.celsius.map_or("not reported".into(), |celsius| format!("{celsius} °C")),
                ),
                (
                    "Throttled",
                    format!(
                        "{} times, for {} s in all",
                        health.throttle_count, health.throttle_seconds
                    ),
                ),
                (
                    "Spare blocks",
                    format!(
                        "{}%, with a warning at {}%",
                        fields["avail_spare"], fields["spare_thresh"]
                    ),
                ),
                ("Life used", format!("{}%", fields["percent_used"])),
                (
                    "Read",
                    format!(
                        "{} in {} commands",
                        data("data_units_read"),
                        fields["host_read_commands"]
                    ),
                ),
                (
                    "Written",
                    format!(
                        "{} in {} commands",
                        data("data_units_written"),
                        fields["host_write_commands"]
                    ),
                ),
                (
                    "Powered on",
                    format!(
                        "{} hours, in {} cycles",
                        fields["power_on_hours"], fields["power_cycles"]
                    ),
                ),
                ("Unsafe shutdowns", fields["unsafe_shutdowns"].to_string()),
                ("Media errors", fields["media_errors"].to_string()),
                ("Logged errors", fields["num_err_log_entries"].to_string()),
            ];
            let text = match kind {
                DriveKind::Pcie => table("Health", &rows),
                _ => format!(
                    "{} is served by a software controller, which has no sensors or history.",
                    drive.name()
                ),
            };
            Ok((json!({ "drive": kind.to_string(), "smart": fields }), text))
        })
    }
}
