//! `nvm-ctl identify`.

use clap::Args;
use nvm_gpu::{
    Result,
    internals::{
        driver::{Controller, Namespace},
        spec::{NamespaceData, PAGE, admin},
        units::Bytes,
    },
};
use serde_json::{Value, json};

use super::fields::{Field, decode, table};
use crate::{ctl::drive_flags::DriveFlags, flags};

#[rustfmt::skip]
const CONTROLLER: &[Field] = &[
    ("vid", 0, 2), ("ssvid", 2, 2), ("sn", 4, 20), ("mn", 24, 40), ("fr", 64, 8), ("rab", 72, 1),
    ("ieee", 73, 3), ("cmic", 76, 1), ("mdts", 77, 1), ("cntlid", 78, 2), ("ver", 80, 4),
    ("rtd3r", 84, 4), ("rtd3e", 88, 4), ("oaes", 92, 4), ("ctratt", 96, 4), ("cntrltype", 111, 1),
    ("oacs", 256, 2), ("acl", 258, 1), ("aerl", 259, 1), ("frmw", 260, 1), ("lpa", 261, 1),
    ("elpe", 262, 1), ("npss", 263, 1), ("wctemp", 266, 2), ("cctemp", 268, 2), ("tnvmcap", 280, 16),
    ("unvmcap", 296, 16), ("sqes", 512, 1), ("cqes", 513, 1), ("maxcmd", 514, 2), ("nn", 516, 4),
    ("oncs", 520, 2), ("fuses", 522, 2), ("fna", 524, 1), ("vwc", 525, 1), ("awun", 526, 2),
    ("awupf", 528, 2), ("sgls", 536, 4), ("subnqn", 768, 256),
];

#[rustfmt::skip]
const NAMESPACE: &[Field] = &[
    ("nsze", 0, 8), ("ncap", 8, 8), ("nuse", 16, 8), ("nsfeat", 24, 1), ("nlbaf", 25, 1),
    ("flbas", 26, 1), ("mc", 27, 1), ("dpc", 28, 1), ("dps", 29, 1), ("nmic", 30, 1),
    ("dlfeat", 33, 1), ("noiob", 46, 2), ("nvmcap", 48, 16), ("npwg", 64, 2), ("npwa", 66, 2),
    ("nows", 72, 2), ("nsattr", 99, 1),
];

const FORMAT: &[Field] = &[("ms", 0, 2), ("ds", 2, 1), ("rp", 3, 1)];

#[derive(Args)]
pub struct Identify {
    #[command(flatten)]
    drive: DriveFlags,

    /// Only this namespace [default: every active one]
    #[arg(short, long, visible_alias = "ns", value_name = "ID", value_parser = flags::positive::<u32>)]
    namespace: Option<u32>,
}

fn controller(controller: &Controller) -> Result<(Value, String)> {
    let (page, data) = (controller.identify(admin::CNS_CONTROLLER, 0)?, controller.data());
    let fields = decode(&page, CONTROLLER);
    let version =
        format!("{}.{}.{}", data.version >> 16, data.version >> 8 & 0xff, data.version & 0xff);
    let transfer = Some(controller.max_transfer()).filter(|&bytes| bytes < u64::MAX);
    let rows = [
        ("PCI Vendor ID", format!("{:x} {:x}", page[0], page[1])),
        ("PCI Subsystem Vendor ID", format!("{:x} {:x}", page[2], page[3])),
        ("NVM Express version", version),
        ("Controller page size", PAGE.to_string()),
        ("Max queue entries", controller.capabilities().max_entries.to_string()),
        ("Serial Number", data.serial.clone()),
        ("Model Number", data.model.clone()),
        ("Firmware revision", data.firmware.clone()),
        ("Max data transfer size", transfer.map_or("no limit".into(), |bytes| bytes.to_string())),
        ("Max outstanding commands", fields["maxcmd"].to_string()),
        ("Max number of namespaces", data.max_nsid.to_string()),
        ("Current number of CQs", controller.queue_pairs().to_string()),
        ("Current number of SQs", controller.queue_pairs().to_string()),
    ];
    Ok((fields.into(), table("Controller information", &rows)))
}

fn namespace(controller: &Controller, id: u32) -> Result<(Value, String)> {
    let page = Namespace::identify(controller, id)?;
    let (data, mut object) = (NamespaceData::decode(&page), json!({ "nsid": id }));
    for (key, value) in decode(&page, NAMESPACE) {
        object[key] = value;
    }
    let formats = page[128..384].chunks(4).take(usize::from(page[25]) + 1);
    object["lbafs"] = formats.map(|format| Value::from(decode(format, FORMAT))).collect();
    let block = 1u64.checked_shl(data.block_shift.into()).unwrap_or(0);
    let size = |blocks: u64| format!("{blocks} blocks ({})", Bytes(blocks.saturating_mul(block)));
    let mut rows = vec![
        ("Namespace identifier", format!("{id:x}")),
        ("Logical block size", format!("{block} bytes")),
        ("Namespace size", size(data.blocks)),
        ("Namespace capacity", size(data.capacity)),
    ];
    if data.metadata > 0 {
        rows.push((
            "Metadata",
            format!("{} bytes a block, so nvm-gpu cannot use it", data.metadata),
        ));
    }
    Ok((object, table("Namespace information", &rows)))
}

impl Identify {
    pub fn run(&self) -> Result<()> {
        self.drive.report(|| {
            let drive = self.drive.open_controller()?;
            let (fields, text) = controller(&drive)?;
            let ids =
                self.namespace.map_or_else(|| Namespace::active(&drive), |id| Ok(vec![id]))?;
            let namespaces = ids.into_iter().map(|id| namespace(&drive, id));
            let (namespaces, texts): (Vec<_>, Vec<_>) = namespaces.collect::<Result<_>>()?;
            let object = json!({
                "drive": drive.transport().kind().to_string(),
                "queues": drive.queue_pairs(),
                "queue_entries": drive.capabilities().max_entries,
                "controller": fields,
                "namespaces": namespaces,
            });
            Ok((object, [vec![text], texts].concat().join("\n")))
        })
    }
}
