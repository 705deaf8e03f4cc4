//! From the record that a kernel leaves of its first failure to an error that names the cause.

use std::time::Duration;

use super::{GpuQueues, sys};
use crate::{
    Error, ErrorKind, error,
    nvme::spec::{Status, io},
    units::Bytes,
};

/// A kernel cannot tell these two causes apart, since one number shows both.
const WRONG_BUFFER: &str = "its buffer was made for other queues, or the kernel was compiled with the headers of \
                            another version of nvm-gpu";

/// For a kernel whose queues went with a reset that it did not cause.
pub fn reset_by_another(queues: &GpuQueues) -> Error {
    let name = queues.volume.name();
    error!(Controller, "{name} was reset while a kernel used it, after a failure on other queues")
        .with_help("the error of those queues names the cause; these serve the next launch")
}

pub fn explain(queues: &GpuQueues, first: &sys::nvm_failure) -> Error {
    let (volume, drive, code) = (&queues.volume, &queues.descriptor, first.status & 0xff);
    let (index, id) = (first.queue, first.cid);
    let (pair, member) = (index / drive.members, (index % drive.members) as usize);
    let controller = volume.members()[member].namespace.controller();
    let name = controller.name();
    let queue = u32::from(queues.sets[member].first()).wrapping_add(pair);
    // A command has the drive's LBA, and a request that was refused its file's.
    let is_command = matches!(code, sys::NVM_DRIVE_ERROR | sys::NVM_TIMEOUT);
    let name_of_blocks = if is_command { volume.name() } else { queues.volume().name() };
    let mut what = io::describe(first.opcode as u8, first.lba, name_of_blocks);
    if drive.members > 1 && is_command {
        what += &format!(", on {name},");
    }
    let is_flush = code == sys::NVM_TIMEOUT && first.opcode as u8 == io::FLUSH;
    let is_own = first.opcode & sys::NVM_OWN_COMMAND != 0;
    let timeouts = if is_flush { sys::NVM_FLUSH_TIMEOUTS } else { 1 };
    let timeout = Duration::from_nanos(drive.timeout_ns) * timeouts;
    let more = match first.count - 1 {
        0 => String::new(),
        1 => "; 1 more failure followed".into(),
        count => format!("; {count} more failures followed"),
    };
    let refused = |why: &str| error!(Invalid, "a kernel's {what} was refused: {why}{more}");
    let unanswered = |error: Error| match controller.check_health() {
        Ok(()) if !queues.is_live() => reset_by_another(queues),
        Ok(()) => controller
            .transport()
            .explain(error.with_help("if the drive is only slow, raise the timeout")),
        Err(cause) => cause.context(name),
    };
    match code {
        sys::NVM_DRIVE_ERROR => {
            let status = Status::from_field((first.status >> 8) as u16);
            let message = format!("{what} failed: {status}, on queue {queue}, id {id}{more}");
            controller.transport().explain(Error::new(ErrorKind::Command(status), message))
        }
        sys::NVM_BAD_RANGE if is_own => {
            refused("a command goes to one drive, and this is a stripe or a file on one")
        }
        sys::NVM_BAD_BOUNDS if is_own => refused(&format!(
            "its bytes are not those that it moves, or exceed its buffer or the request size of {}",
            Bytes(1 << (drive.command_shift + drive.block_shift))
        )),
        sys::NVM_BAD_ALIGNMENT if is_own => {
            refused("its buffer offset or its length is not a multiple of 16")
        }
        sys::NVM_BAD_RANGE if queues.file.is_some() => refused(
            "it has no blocks, or reaches past the end that the file has now, or had at first",
        ),
        sys::NVM_BAD_RANGE => {
            refused(&format!("it has no blocks, or reaches past the drive's {}", volume.blocks()))
        }
        sys::NVM_BAD_BOUNDS => refused("it does not fit its buffer"),
        sys::NVM_BAD_ALIGNMENT => refused("its buffer offset is not a multiple of 16"),
        sys::NVM_BAD_BUFFER => refused(WRONG_BUFFER),
        sys::NVM_BAD_COMPLETION => refused("its completion is not in global memory"),
        sys::NVM_READ_ONLY => refused("the drive was opened for reading only"),
        sys::NVM_WRONG_PATH => {
            refused("it was compiled with NVM_DIRECT_ONLY, and this drive needs more")
        }
        sys::NVM_TIMEOUT => unanswered(error!(
            Timeout,
            "{what} did not complete within {timeout:?}, on queue {queue}, id {id}"
        )),
        sys::NVM_STALLED => unanswered(error!(
            Timeout,
            "queue {queue} of {name} is full, and completed nothing for {timeout:?}"
        )),
        sys::NVM_STRAY => {
            error!(
                Controller,
                "{name} completed command {id} on queue {queue}, which was not in flight"
            )
        }
        sys::NVM_NO_QUEUE => error!(
            Timeout,
            "a block waited for {timeout:?} while other blocks kept all {} queues of {}",
            drive.member_queues,
            volume.name()
        )
        .with_help("launch no more blocks with a BlockQueue than there are queues"),
        sys::NVM_QUEUE_BUSY => error!(
            Invalid,
            "queue {queue} of {name} had commands in flight when a BlockQueue began or ended, or was used \
             through the Drive in between"
        )
        .with_help("wait for every request first, and make all calls on the BlockQueue"),
        sys::NVM_INTERNAL => error!(Gpu, "a doorbell of queue {queue} was rung out of order")
            .with_help("this is a bug in nvm-gpu; please report it"),
        code => error!(Gpu, "a kernel left the unknown failure code {code}")
            .with_help("something has overwritten the queues' memory"),
    }
}
