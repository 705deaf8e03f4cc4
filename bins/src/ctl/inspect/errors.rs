//! `nvm-ctl errors`.

use clap::Args;
use nvm_gpu::{
    Result,
    internals::spec::{
        PAGE, admin,
        log::{self, LoggedError},
    },
};
use serde_json::json;

use crate::ctl::drive_flags::DriveFlags;

/// Where identify data says how many entries the log has, less one.
const ELPE: usize = 262;

#[derive(Args)]
pub struct Errors {
    #[command(flatten)]
    drive: DriveFlags,
}

fn describe(error: &LoggedError) -> String {
    let LoggedError { count, queue, id, status, block, nsid } = *error;
    match queue {
        0xffff => format!("{count}: {status}, of no command"),
        0 => format!("{count}: {status}, of admin command {id}"),
        _ => format!(
            "{count}: {status}, at block {block} of namespace {nsid}, on queue {queue}, id {id}"
        ),
    }
}

impl Errors {
    /// The newest 64 entries at most, which is a page.
    pub fn run(&self) -> Result<()> {
        self.drive.report(|| {
            let drive = self.drive.open_controller()?;
            let entries = usize::from(drive.identify(admin::CNS_CONTROLLER, 0)?[ELPE]) + 1;
            let errors = LoggedError::decode_all(&drive.log(log::ERRORS, (entries * log::ERROR_BYTES).min(PAGE as usize))?);
            let object = |error: &LoggedError| {
                let LoggedError { count, queue, id, status, block, nsid } = *error;
                let (code, message) = (status.code(), status.to_string());
                json!({ "error_count": count, "sqid": queue, "cmdid": id, "status": code, "message": message, "lba": block, "nsid": nsid })
            };
            let mut lines: Vec<_> = errors.iter().map(describe).collect();
            if lines.is_empty() {
                lines.push(format!("{} has logged no error.", drive.name()));
            }
            let errors: Vec<_> = errors.iter().map(object).collect();
            Ok((json!({ "drive": drive.transport().kind().to_string(), "errors": errors }), lines.join("\n")))
        })
    }
}
