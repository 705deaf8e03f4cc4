//! The admin commands that create and delete I/O queue pairs, under a controller's lock.

use std::ops::Range;

use super::{
    CommandData, Controller,
    controller::State,
    readiness::{TIMEOUT, retry},
    ring::Rings,
};
use crate::{
    Error, ErrorKind, Result,
    nvme::{
        dma::BusAddr,
        spec::{Command, admin, io},
    },
    wait,
};

/// Creates a CQ and its SQ, or neither. A refusal leaves the controller's other queues running.
pub(super) fn create_pair(
    controller: &Controller,
    state: &mut State,
    id: u16,
    (sq_entries, cq_entries): (u32, u32),
    (sq, cq): (BusAddr, BusAddr),
) -> Result<()> {
    let (name, epoch) = (controller.name(), state.epoch);
    let explain = |error| {
        controller.transport().explain(error).context(format!("cannot create queue {id} on {name}"))
    };
    controller.run_locked(state, Command::create_cq(id, cq_entries, cq.0)).map_err(explain)?;
    let created = controller.run_locked(state, Command::create_sq(id, sq_entries, sq.0));
    let undo = |_: &_| delete_queue(controller, state, admin::DELETE_CQ, id, epoch);
    created.map(drop).map_err(explain).inspect_err(undo)
}

/// Deletes pairs that were created in `epoch`. That of an SQ completes once its commands have ended.
pub(super) fn delete_pairs(
    controller: &Controller,
    state: &mut State,
    ids: Range<u32>,
    epoch: u64,
) {
    for id in ids {
        for opcode in [admin::DELETE_SQ, admin::DELETE_CQ] {
            delete_queue(controller, state, opcode, id as u16, epoch);
        }
    }
}

/// A controller that will not delete a queue is reset.
fn delete_queue(controller: &Controller, state: &mut State, opcode: u8, id: u16, epoch: u64) {
    if epoch == state.epoch
        && controller.run_locked(state, Command::delete_queue(opcode, id)).is_err()
    {
        let _ = controller.halt_locked(state);
    }
}

/// Reads a block of each namespace until it is ready, since kernels retry nothing. It borrows the
/// queue `id`, which must be reserved and not exist.
pub(super) fn wait_for_media(controller: &Controller, state: &mut State, id: u16) -> Result<()> {
    let registers = &controller.registers;
    // A software controller is ready at once.
    while let Some((nsid, block_bytes)) = state.readiness.unproven()
        && registers.transport.crosses_pcie()
    {
        let data = CommandData::new(controller, block_bytes)?;
        let mut rings = Rings::allocate(registers, id, 2, 2, None)?;
        create_pair(controller, state, id, rings.entries(), rings.addresses())?;
        let (read, epoch) = (Command::transfer(io::READ, nsid, 0, 1, data.prps), state.epoch);
        let answer = retry(|| rings.exchange(registers, read, TIMEOUT));
        match answer {
            Ok(_) => delete_pairs(controller, state, id.into()..u32::from(id) + 1, epoch),
            // The error to report is the first.
            Err(_) => drop(controller.halt_locked(state)),
        }
        let what = format!("waiting for namespace {nsid} of {}", controller.name());
        let status = answer.map_err(|error| error.context(&what))?.status;
        // Any other failure is one for the caller's own commands to meet.
        if status.is_not_ready_yet() {
            wait::check_interrupt()?;
            let message = format!("{what}: after {TIMEOUT:?} it still answers: {status}");
            return Err(Error::new(ErrorKind::Command(status), message));
        }
        state.readiness.prove(nsid);
    }
    Ok(())
}
