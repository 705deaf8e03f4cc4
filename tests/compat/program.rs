//! Every name of the last release's Rust interface. Its argument is the stored stripe.

use std::{env, fmt::Debug, sync::Arc, time::Duration};

use nvm_gpu::{
    Array, ArrayArg, ArrayCounts, ArrayOptions, Buffer, BufferArg, Drive, DriveArg, Error,
    ErrorKind, OpenOptions, Path, QueueOptions, Queues, Result, Scope, compile,
    cudarc::driver::{CudaModule, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice},
};

fn is_shared<T: Debug + Send + Sync + 'static>() {}
fn is_options<T: Clone + Debug + Send + Sync>(_: &T) {}
fn is_argument<T: Copy + Debug + DeviceRepr>(_: T) {}
fn is_slice<T: DeviceSlice<u8> + DevicePtr<u8> + DevicePtrMut<u8>>(_: &T) {}

/// It needs a GPU, and so is only compiled.
pub fn on_a_gpu(drive: &Drive, stream: &Arc<CudaStream>) -> Result<(Arc<CudaModule>, u64)> {
    let mut options = QueueOptions::new();
    is_options(&*options.path(Path::Direct).requests(32u32).request_size(512u64));
    let (mut queues, other): (Queues, _) = (drive.queues(stream)?, options.create(drive, stream)?);
    let (Path::Direct | Path::Staged) = other.path();
    let mut buffer: Buffer = queues.buffer(4096usize)?;
    is_slice(&buffer);
    let mut options = ArrayOptions::new(1 << 20);
    is_options(&*options.offset(0).size(512).line_size(512).write(true));
    let mut array: Array = options.create(&queues)?;
    queues.scope::<(), Error>(|scope: &Scope<'_>| {
        is_argument::<DriveArg<'_>>(scope.drive());
        is_argument::<BufferArg<'_>>(scope.buffer(&mut buffer));
        scope.array(&array).map(is_argument::<ArrayArg<'_>>)
    })?;
    array.flush()?;
    let ArrayCounts { hits, misses, evictions, write_backs, .. } = array.counts()?;
    let sum = array.size() + hits + misses + evictions + write_backs;
    array.close()?;
    Ok((compile(stream.context(), "")?, sum))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    use ErrorKind::{
        Command, Controller, Gpu, Invalid, Os, OutOfMemory, Timeout, Unsupported, Usage,
    };
    is_shared::<(Drive, Queues, Buffer, Array, Error)>();
    is_options(&(OpenOptions::default(), QueueOptions::default(), ArrayCounts::default()));
    is_options(&[Controller, Gpu, Invalid, OutOfMemory, Timeout, Unsupported, Usage]);

    let stored = Drive::open(env::args_os().nth(1).ok_or("name the stripe")?)?;
    let mut bytes = vec![0; stored.size() as usize];
    stored.read_at(&mut bytes, 0)?;
    assert!(bytes.into_iter().eq((1..24576u64).step_by(8).flat_map(u64::to_le_bytes)));

    let mut options = OpenOptions::new();
    options.write(true).namespace(1).timeout(Duration::from_secs(30));
    let drive = options.open_stripe(&["emu:error-lba=9", "emu"])?;
    drive.write_at(b"text", 510)?;
    drive.flush()?;
    let error = drive.read_at(&mut [0], 9 * drive.block_size()).unwrap_err();
    assert!(matches!(error.kind(), Command(_)) && error.nvme_status() == Some(0x281));
    let error = options.open("/no/such/file").unwrap_err();
    assert_eq!((error.kind(), error.raw_os_error(), error.help()), (Os, Some(2), None));
    assert_eq!(error.message(), error.to_string());
    Ok(())
}
