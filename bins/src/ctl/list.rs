//! `nvm-ctl list`.

use clap::Args;
use nvm_gpu::{
    Error, Result,
    internals::{
        system::{PciDrive, names},
        transport::shared::{Client, protocol::ServerStatus, socket_directory},
        units::Bytes,
    },
};
use serde::Serialize;
use serde_json::json;

use super::print::{print, print_json};
use crate::{machine::holders::holders, stderr};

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

/// Each server that answers, or why it does not.
fn servers() -> Vec<Result<ServerStatus>> {
    let directory = socket_directory();
    let paths = names(&directory).into_iter().map(|name| directory.join(name));
    let sockets = paths.filter(|it| it.extension() == Some("sock".as_ref()) && !it.is_symlink());
    sockets.filter_map(|path| Client::status(&path).transpose()).collect()
}

fn print_server(server: &ServerStatus) -> Result<()> {
    let (ServerStatus { drive, queue_pairs, share, resets, .. }, machine) =
        (server, crate::machine::current());
    let export =
        server.export.as_ref().map(|it| format!(", as /dev/{} too", it.disk)).unwrap_or_default();
    let (process, pairs) =
        (machine.describe_process(server.pid), format!("{queue_pairs} queue pairs"));
    print(format_args!(
        "\n{drive} is served by {process}{export}: {pairs}, {share} for each client, {resets} resets"
    ))?;
    server.clients.iter().try_for_each(|client| {
        let (process, uid) = (machine.describe_process(client.pid), client.uid);
        let (pairs, leases) = (client.queue_pairs, client.leases);
        print(format_args!("  {process}, of user {uid}: {pairs} queue pairs, {leases} leases"))
    })
}

impl List {
    pub fn run(&self) -> Result<()> {
        let warn = |error: &Error| stderr::say(format_args!("warning: {error}"));
        let servers: Vec<_> =
            servers().into_iter().filter_map(|it| it.inspect_err(warn).ok()).collect();
        let entries: Vec<_> = crate::machine::current().drives().iter().map(Entry::of).collect();
        if self.json {
            return print_json(json!({ "drives": entries, "servers": servers }));
        }
        Self::print_drives(&entries)?;
        servers.iter().try_for_each(print_server)
    }

    fn print_drives(entries: &[Entry]) -> Result<()> {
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
