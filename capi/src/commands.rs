//! NVMe commands of the caller's own.

use std::{ffi::c_void, mem::MaybeUninit, ptr::NonNull, slice};

use nvm_gpu::{Command, Completion, Drive, Result};

use crate::{
    boundary::{address, guarded, required, usage},
    sys::{nvm_command_fields, nvm_command_result, nvm_result},
};

type Call = unsafe fn(&Drive, &Command, &mut [u8]) -> Result<Completion>;

fn parse(fields: &nvm_command_fields) -> Result<Command> {
    let nvm_command_fields { opcode, nsid, cdw2, cdw3, cdw10, cdw11, cdw12, cdw13, cdw14, cdw15 } =
        *fields;
    let opcode = u8::try_from(opcode).map_err(|_| usage(format!("{opcode:#x} is no opcode")))?;
    Ok(Command { opcode, nsid, cdw2, cdw3, cdw10, cdw11, cdw12, cdw13, cdw14, cdw15 })
}

/// # Safety
/// The arguments must be as `nvm_admin` describes them.
unsafe fn send(
    call: Call,
    handle: Option<&Drive>,
    command: Option<&nvm_command_fields>,
    (data, bytes): (Option<NonNull<c_void>>, u64),
    answer: Option<&mut MaybeUninit<nvm_command_result>>,
) -> nvm_result {
    guarded(|| {
        let (drive, command) = (required("handle", handle)?, parse(required("command", command)?)?);
        let (answer, data) = (required("result", answer)?, address("data", data, bytes == 0)?);
        let bytes =
            isize::try_from(bytes).map_err(|_| usage(format!("no buffer has {bytes} bytes")))?;
        // SAFETY: the caller passes that many bytes, and vouches that the command moves those.
        let Completion { result, status, do_not_retry, .. } = unsafe {
            call(drive, &command, slice::from_raw_parts_mut(data as *mut u8, bytes as usize))
        }?;
        let (status, do_not_retry) = (status.into(), do_not_retry.into());
        answer.write(nvm_command_result { result, status, do_not_retry });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_admin(
    handle: Option<&Drive>,
    command: Option<&nvm_command_fields>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    result: Option<&mut MaybeUninit<nvm_command_result>>,
) -> nvm_result {
    // SAFETY: the caller's promise.
    unsafe { send(Drive::admin, handle, command, (data, bytes), result) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_command(
    handle: Option<&Drive>,
    command: Option<&nvm_command_fields>,
    data: Option<NonNull<c_void>>,
    bytes: u64,
    result: Option<&mut MaybeUninit<nvm_command_result>>,
) -> nvm_result {
    // SAFETY: the caller's promise.
    unsafe { send(Drive::command, handle, command, (data, bytes), result) }
}
