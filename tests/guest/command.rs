//! For the guests: sends one NVMe command, and prints its status. FILE is its data, both ways.

#[path = "../src/script/command.rs"]
mod command;
#[rustfmt::skip]
#[path = "../src/script/sys.rs"]
mod sys;

use std::{env, error::Error, fs};

use nvm_gpu::{Command, OpenOptions, QueueOptions, internals::units::parse_size};
// It has the kernel.
use nvm_gpu_tests as _;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, how, file, fields @ ..] = &env::args().collect::<Vec<_>>()[..] else {
        return Err(
            "usage: guest-command DRIVE admin|io|kernel FILE OPCODE NSID CDW10 CDW11 CDW12".into(),
        );
    };
    let fields: Result<Vec<_>, _> =
        fields.iter().map(|it| parse_size(it).map(|it| it as u32)).collect();
    let [opcode, nsid, cdw10, cdw11, cdw12] = fields?[..] else { return Err("5 fields".into()) };
    let command = Command { opcode: opcode as u8, nsid, cdw10, cdw11, cdw12, ..Command::default() };
    let (drive, mut data) = (OpenOptions::new().write(true).open(name)?, fs::read(file)?);
    let status = match &how[..] {
        // SAFETY: the cases send only commands whose length the library checks.
        "admin" => unsafe { drive.admin(&command, &mut data) }?.status,
        // SAFETY: as above.
        "io" => unsafe { drive.command(&command, &mut data) }?.status,
        _ => {
            let mut options = QueueOptions::new();
            let gpu = nvm_gpu_sim::shared_gpu();
            let queues = options.requests(1).request_size(64 << 10).create_raw(&drive, &gpu)?;
            let mut commands = [(command, data)];
            let (statuses, result) = command::send(&queues, &mut commands);
            [(_, data)] = commands;
            if statuses[0] == 0 { result.map(|()| 0)? } else { statuses[0] }
        }
    };
    println!("{status:#x}");
    Ok(fs::write(file, data)?)
}
