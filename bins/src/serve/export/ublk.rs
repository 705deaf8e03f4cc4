//! The ublk device, and the thread that serves its one queue.

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use libublk::{
    BufDesc, UblkError, UblkFlags, UblkIORes,
    ctrl::{UblkCtrl, UblkCtrlBuilder},
    io::{BufDescList, UblkDev, UblkIOCtx, UblkQueue},
    sys,
};
use nix::libc;
use nvm_gpu::{
    Error, Result, error,
    internals::{driver::Namespace, wait::Backoff},
};
use parking_lot::Mutex;

use crate::serve::block_io::{BlockIo, Operation};

const CONTROL: &str = "/dev/ublk-control";
const SECTOR_SHIFT: u32 = 9;
const LARGEST_DISCARD: u32 = 1 << 30;
/// The drive raises no interrupt, so commands in flight are polled for.
const POLLING: Backoff =
    Backoff { spin: Duration::from_micros(200), divisor: 8, longest: Duration::from_millis(1) };

fn describe(namespace: &Namespace, device: &mut UblkDev) {
    let (data, shift) = (namespace.controller().data(), namespace.block_shift() as u8);
    device.set_default_params(namespace.blocks() << shift);
    let sys::ublk_params { types, basic, discard, .. } = &mut device.tgt.params;
    basic.attrs =
        if data.write_cache { sys::UBLK_ATTR_VOLATILE_CACHE | sys::UBLK_ATTR_FUA } else { 0 };
    (basic.logical_bs_shift, basic.physical_bs_shift, basic.io_min_shift) = (shift, shift, shift);
    basic.chunk_sectors = (namespace.boundary().unwrap_or(0) >> SECTOR_SHIFT) as u32;
    if data.has_dataset_management {
        *types |= sys::UBLK_PARAM_TYPE_DISCARD;
        (discard.discard_granularity, discard.max_discard_segments) = (1 << shift, 1);
        discard.max_discard_sectors = LARGEST_DISCARD >> SECTOR_SHIFT;
    }
}

fn operation(request: &sys::ublksrv_io_desc, block_shift: u32) -> Option<Operation> {
    let lba = |sector: u64| sector >> (block_shift - SECTOR_SHIFT);
    let blocks =
        || lba(request.start_sector)..lba(request.start_sector + u64::from(request.nr_sectors));
    Some(match request.op_flags & 0xff {
        sys::UBLK_IO_OP_READ => Operation::Read(blocks()),
        sys::UBLK_IO_OP_WRITE => {
            Operation::Write(blocks(), request.op_flags & sys::UBLK_IO_F_FUA != 0)
        }
        sys::UBLK_IO_OP_DISCARD => Operation::Discard(blocks()),
        sys::UBLK_IO_OP_FLUSH => Operation::Flush,
        _ => return None,
    })
}

/// Returns when the device has been stopped.
fn serve(device: &UblkDev, io: &mut BlockIo) -> Result<(), UblkError> {
    let mut buffers = device.alloc_queue_io_bufs();
    let queue = UblkQueue::new(0, device)?;
    let queue = queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
    let bytes_of = |tag| (queue.get_iod(tag).nr_sectors << SECTOR_SHIFT) as usize;
    let complete = |tag, buffer: &[u8], result| {
        queue.complete_io_cmd_unified(tag, BufDesc::Slice(buffer), Ok(UblkIORes::Result(result)))
    };
    let (mut arrived, mut last_work) = (Vec::new(), Instant::now());
    loop {
        let waits = usize::from(io.is_idle());
        let polled = queue.flush_and_wake_io_tasks(
            |data, cqe, _| {
                if cqe.result() == sys::UBLK_IO_RES_OK as i32 {
                    arrived.push(UblkIOCtx::user_data_to_tag(data) as u16);
                }
            },
            waits,
        );
        match polled {
            Err(UblkError::QueueIsDown) => return Ok(()),
            Err(UblkError::IOError(cause)) if cause.kind() == std::io::ErrorKind::Interrupted => {}
            polled => drop(polled?),
        }
        for tag in arrived.drain(..) {
            let buffer = buffers[usize::from(tag)].as_slice();
            let Some(operation) = operation(queue.get_iod(tag), io.namespace.block_shift()) else {
                complete(tag, buffer, -libc::EOPNOTSUPP)?;
                continue;
            };
            if let Operation::Write(..) = operation {
                io.buffer(tag).write(0, &buffer[..bytes_of(tag)]);
            }
            io.start(tag, &operation);
            last_work = Instant::now();
        }
        while let Some((tag, has_succeeded)) = io.poll() {
            let buffer = buffers[usize::from(tag)].as_mut_slice();
            if queue.get_iod(tag).op_flags & 0xff == sys::UBLK_IO_OP_READ {
                io.buffer(tag).read(0, &mut buffer[..bytes_of(tag)]);
            }
            complete(tag, buffer, if has_succeeded { bytes_of(tag) as i32 } else { -libc::EIO })?;
            last_work = Instant::now();
        }
        if !io.is_idle() {
            POLLING.pause(last_work.elapsed());
        }
    }
}

/// Makes the device and serves it, and sends its id once its disk exists. New kernels add partitions later.
fn run(io: BlockIo, started: mpsc::Sender<Result<u32>>) -> Result<(), UblkError> {
    let builder =
        UblkCtrlBuilder::default().name("nvm-gpu").dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV);
    let control =
        builder.nr_queues(1).depth(io.depth()).io_buf_bytes(io.max_transfer() as u32).build()?;
    let (namespace, io) = (io.namespace.clone(), Arc::new(Mutex::new(io)));
    let ran = control.run_target(
        |device| {
            describe(&namespace, device);
            Ok(())
        },
        move |_, device| {
            serve(device, &mut io.lock()).unwrap_or_else(|why| {
                crate::stderr::say(format_args!("error: the export has failed: {why}"))
            });
        },
        move |control| drop(started.send(Ok(control.dev_info().dev_id))),
    );
    // A program may still have it open, and a plain removal would wait for that one.
    ran.and(control.del_dev_async()).map(drop)
}

/// Returns the device's id, and the thread that ends after [`stop`].
pub fn start(io: BlockIo) -> Result<(u32, JoinHandle<()>)> {
    if !Path::new(CONTROL).exists() {
        return Err(error!(Unsupported, "there is no {CONTROL}").with_help(
            "run `modprobe ublk_drv`; it needs Linux 6.0 or later, with CONFIG_BLK_DEV_UBLK",
        ));
    }
    let (started, result) = mpsc::channel();
    let thread = thread::Builder::new().name("nvm-export".into()).spawn(move || {
        if let Err(why) = run(io, started.clone()) {
            let error =
                error!(Os, "ublk refused: {why}").with_help("run as root, with io_uring allowed");
            let _ = started.send(Err(error));
        }
    });
    let thread = thread.map_err(|cause| Error::os("cannot start its thread", cause))?;
    let id = result.recv().unwrap_or_else(|_| Err(error!(Os, "its thread has ended")))?;
    Ok((id, thread))
}

/// Has Linux finish the device's requests, and remove its disk.
pub fn stop(id: u32) {
    // It fails only for a device that has gone already.
    let _ = UblkCtrl::new_simple(id as i32).and_then(|control| control.kill_dev());
}

/// Linux removes the disk of a server that was killed, and keeps its id.
pub fn remove_if_dead(id: u32) {
    let control = Path::new(CONTROL).exists().then(|| UblkCtrl::new_simple(id as i32).ok());
    let is_dead = |it: &UblkCtrl| u32::from(it.dev_info().state) == sys::UBLK_S_DEV_DEAD;
    control.flatten().filter(is_dead).map(|control| control.del_dev_async());
}
