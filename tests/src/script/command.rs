//! Sending I/O commands from a kernel. The guests' `guest-command` includes this too.

use nvm_gpu::{
    Command, Queues, Result,
    internals::cuda::{DeviceMemory, Grid, Program},
};

use super::sys::{command_job, command_params};

pub const SENDER: Program = nvm_gpu::program!(nvm_send_commands, "", "command.cu", ["command.h"]);

/// Sends all at once, a thread for each, and updates their data. Returns each one's NVMe status
/// code, and the launch's result.
pub fn send(queues: &Queues<()>, commands: &mut [(Command, Vec<u8>)]) -> (Vec<u16>, Result<()>) {
    let mut end = 0;
    let job = |(command, data): &(Command, Vec<u8>)| {
        let (offset, bytes) = (end, data.len() as u32);
        end += u64::from(bytes).next_multiple_of(16);
        let dwords = [command.cdw10, command.cdw11, command.cdw12, command.cdw13];
        command_job { offset, bytes, opcode: command.opcode.into(), dwords, ..Default::default() }
    };
    let jobs: Vec<_> = commands.iter().map(job).collect();
    let buffer = queues.buffer(end as usize + 16).unwrap();
    for (job, (_, data)) in jobs.iter().zip(&*commands) {
        buffer.with_memory(|memory| memory.upload(job.offset, &data[..])).unwrap();
    }
    let list = DeviceMemory::with(&queues.inspect(|it| it.device().clone()), &jobs).unwrap();
    let params = command_params {
        drive: queues.descriptor(),
        buffer: buffer.descriptor(),
        jobs: list.address(),
        count: jobs.len() as u64,
    };
    let (kernel, grid) = (queues.load(&SENDER, &[]).unwrap(), Grid::covering(jobs.len() as u32));
    // SAFETY: this is the kernel's structure, and all that it names outlives the call.
    let result = unsafe { queues.run(&kernel, grid, &params, None) };
    for (job, (_, data)) in jobs.iter().zip(commands) {
        buffer.with_memory(|memory| memory.download(job.offset, &mut data[..])).unwrap();
    }
    let jobs = list.to_vec::<command_job>(0, jobs.len()).unwrap();
    (jobs.iter().map(|job| job.status as u16 & 0x7ff).collect(), result.map(drop))
}
