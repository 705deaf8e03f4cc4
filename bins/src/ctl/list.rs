//! `nvm-ctl list`.

use clap::Args;
use nvm_gpu::{
    Result,
    internals::{system::PciDrive, units::Bytes},
};
use serde::Serialize;
use serde_json::json;

use super::print::{print, print_json};
use crate::machine::holders::holders;

#[derive(Args)]
pub struct List {
    /// Print one JSON object on stdout
    #[arg(long)]
    json: bool,
}

/// The keys are an interface. Only Linux's driver knows the model, the serial number and the size.
#[derive(Serialize)]
struct Entry {
    address: String,
    id: Option<String>,
    driver: Option<String>,
    model: Option<String>,
    serial: Option<String>,
    bytes: Option<u64>,
    nodes: Vec<String>,
    holders: Vec<String>,
}

impl Entry {
    fn of(drive: &PciDrive) -> Self {
        Self {
            address: drive.address().to_string(),
            id: drive.device().id().map(|id| id.to_string()),
            driver: drive.device().driver(),
            model: drive.linux_attribute("model"),
            serial: drive.linux_attribute("serial"),
            bytes: drive.disks().iter().map(|disk| disk.bytes).reduce(u64::saturating_add),
            nodes: drive.nodes().iter().map(|node| node.display().to_string()).collect(),
            holders: holders(drive).iter().map(ToString::to_string).collect(),
        }
    }

    fn row(&self) -> [String; 6] {
        let cells = [
            Some(self.address.clone()),
            self.driver.clone(),
            self.model.clone().or(self.id.clone()),
            self.serial.clone(),
            self.bytes.map(|bytes| Bytes(bytes).to_string()),
            (!self.nodes.is_empty()).then(|| self.nodes.join(" ")),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    }
}

impl List {
    pub fn run(&self) -> Result<()> {
        let entries: Vec<_> = crate::machine::current().drives().iter().map(Entry::of).collect();
        if self.json {
            return print_json(json!({ "drives": entries }));
        }
        if entries.is_empty() {
            return print("There is no NVMe drive on the PCI bus. Files and emu need none.");
        }
        let heading = ["ADDRESS", "DRIVER", "MODEL", "SERIAL", "SIZE", "NODES"].map(String::from);
        let rows: Vec<_> = entries.iter().map(Entry::row).collect();
        let width = |column: usize| {
            rows.iter().chain([&heading]).map(|row| row[column].chars().count()).max().unwrap_or(0)
        };
        let print_row = |row: &[String; 6]| {
            let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at)));
            print(cells.collect::<String>().trim_end())
        };
        print_row(&heading)?;
        for (entry, row) in entries.iter().zip(&rows) {
            print_row(row)?;
            entry
                .holders
                .iter()
                .try_for_each(|holder| print(format_args!("  in use: {holder}")))?;
        }
        Ok(())
    }
}
