//! The calls that take cudarc's types, which only a GPU has.

use std::{error::Error, panic, sync::Arc};

use nvm_gpu::cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};

use super::*;
use nvm_gpu::{Array, ArrayOptions, Buffer, Path, QueueOptions, Queues, TableOptions, compile};

/// Each thread moves one block, from `first` on.
const SOURCE: &str = r#"
    #include <nvm/device.cuh>
    extern "C" __global__ void move(nvm::Drive drive, nvm::Buffer buffer, nvm_u64 first, int write) {
        const nvm_u64 i = blockIdx.x * blockDim.x + threadIdx.x;
        if (write) nvm::write(drive, first + i, 1, buffer, i * 512);
        else nvm::read(drive, first + i, 1, buffer, i * 512);
    }"#;
const BYTES: usize = 1024 * 512;

fn transfer(
    (stream, queues, buffer): (&Arc<CudaStream>, &mut Queues, &mut Buffer),
    first: u64,
    write: bool,
    then: fn(),
) -> Result<(), Box<dyn Error>> {
    let kernel = compile(stream.context(), SOURCE)?.load_function("move")?;
    queues.scope(|scope| {
        let (drive, buffer, write) = (scope.drive(), scope.buffer(buffer), i32::from(write));
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&drive).arg(&buffer).arg(&first).arg(&write);
        // SAFETY: these are the kernel's parameters.
        unsafe {
            launch.launch(LaunchConfig {
                block_dim: (64, 1, 1),
                grid_dim: (16, 1, 1),
                shared_mem_bytes: 0,
            })
        }?;
        then();
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU: run scripts/test-gpu.sh"]
fn a_kernel_copies_within_a_file_in_any_context_and_stream() {
    let (primary, own) =
        (CudaContext::new(0).unwrap(), CudaContext::new_non_primary(0, 0).unwrap());
    for stream in
        [primary.default_stream(), primary.new_stream().unwrap(), own.new_stream().unwrap()]
    {
        let (file, data) = random_file(3 * BYTES);
        let drive = OpenOptions::new().write(true).open(file.path()).unwrap();
        let mut queues = drive.queues(&stream).unwrap();
        let mut buffer = queues.buffer(BYTES).unwrap();
        transfer((&stream, &mut queues, &mut buffer), 3, false, || {}).unwrap();
        let wanted = &data[3 * 512..][..BYTES];
        assert!(stream.clone_dtoh(&buffer).unwrap() == wanted);
        let other = stream.context().new_stream().unwrap();
        other.memcpy_htod(&b"head"[..], &mut buffer).unwrap();
        transfer((&stream, &mut queues, &mut buffer), 2048, true, || {}).unwrap();
        // The buffer outlives the rest.
        drop((drive, queues));
        assert!(fs::read(&file).unwrap()[2 * BYTES..] == [b"head", &wanted[4..]].concat());
        assert_eq!(stream.clone_dtoh(&buffer).unwrap()[..4], *b"head");
    }
}

#[test]
#[ignore = "needs a GPU: run scripts/test-gpu.sh"]
fn a_scope_reports_what_its_kernel_ignored_and_waits_through_a_panic() {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let drive = Drive::open("emu:error-lba=5000,latency=100ms").unwrap();
    let mut queues = QueueOptions::new().request_size(512).create(&drive, &stream).unwrap();
    assert_eq!(queues.path(), Path::Staged);
    let mut buffer = queues.buffer(BYTES).unwrap();
    let error = transfer((&stream, &mut queues, &mut buffer), 4500, false, || {}).unwrap_err();
    assert!(error.to_string().contains("read at block 5000 of emu failed"), "{error}");

    let parts = (&stream, &mut queues, &mut buffer);
    let panicking = || transfer(parts, 1, false, || panic!("in a scope")).is_ok();
    assert!(panic::catch_unwind(panic::AssertUnwindSafe(panicking)).is_err());
    assert_eq!(stream.clone_dtoh(&buffer).unwrap()[..8], 513u64.to_le_bytes());
    transfer((&stream, &mut queues, &mut buffer), 0, false, || {}).unwrap();

    let mut foreign = drive.queues(&stream).unwrap().buffer(BYTES).unwrap();
    let error = transfer((&stream, &mut queues, &mut foreign), 0, false, || {}).unwrap_err();
    assert!(error.to_string().contains("made for other queues"), "{error}");
    let direct = QueueOptions::new().path(Path::Direct).create(&drive, &stream);
    assert_eq!(direct.unwrap_err().kind(), ErrorKind::Unsupported);
    let error = compile(stream.context(), "int x = undeclared;").unwrap_err();
    assert!(error.message().contains("\"undeclared\" is undefined"), "{error}");
}

#[test]
#[ignore = "needs a GPU: run scripts/test-gpu.sh"]
fn an_array_reaches_its_stripe_by_a_flush_a_close_and_a_drop() {
    const ADD: &str = r#"
        #include <nvm/array.cuh>
        extern "C" __global__ void add(nvm::Array<unsigned char> bytes) {
            const nvm_u64 i = blockIdx.x * blockDim.x + threadIdx.x;
            bytes.set(i, bytes[i] + 1);
        }"#;
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let kernel = compile(stream.context(), ADD).unwrap().load_function("add").unwrap();
    let [(one, data), (other, _)] = [BYTES; 2].map(random_file);
    let drive = OpenOptions::new().write(true).open_stripe(&[one.path(), other.path()]).unwrap();
    let mut queues = drive.queues(&stream).unwrap();
    let add = |queues: &mut Queues, array: &Array| {
        queues.scope(|scope| {
            let (array, config) = (
                scope.array(array)?,
                LaunchConfig {
                    block_dim: (128, 1, 1),
                    grid_dim: (2 * BYTES as u32 / 128, 1, 1),
                    shared_mem_bytes: 0,
                },
            );
            // SAFETY: this is the kernel's parameter.
            unsafe { stream.launch_builder(&kernel).arg(&array).launch(config) }?;
            Ok::<_, Box<dyn Error>>(())
        })
    };
    let have_gained = |count: u8| {
        let wanted: Vec<_> = data.iter().map(|byte| byte.wrapping_add(count)).collect();
        [&one, &other].iter().all(|file| fs::read(file).unwrap() == wanted)
    };
    let mut options = ArrayOptions::new(64 << 10);
    let mut array = options.write(true).create(&queues).unwrap();
    add(&mut queues, &array).unwrap();
    assert!(!have_gained(1));
    array.flush().unwrap();
    assert!(have_gained(1) && array.counts().unwrap().write_backs >= 256);
    let error = add(&mut drive.queues(&stream).unwrap(), &array).unwrap_err();
    assert!(error.to_string().contains("another's"), "{error}");
    add(&mut queues, &array).unwrap();
    array.close().unwrap();
    assert!(have_gained(2));

    // It outlives the rest.
    let array = options.create(&queues).unwrap();
    add(&mut queues, &array).unwrap();
    drop((drive, queues, array));
    assert!(have_gained(3));
}

#[test]
#[ignore = "needs a GPU: run scripts/test-gpu.sh"]
fn rows_and_ranges_reach_a_caller_s_slices() {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let (file, data) = random_file(BYTES);
    let drive = Drive::open(file.path()).unwrap();
    let mut out = stream.alloc_zeros::<u8>(3000).unwrap();
    drive.read_to_device(&stream, &mut out, 77).unwrap();
    assert!(stream.clone_dtoh(&out).unwrap() == data[77..3077]);

    let table = TableOptions::new(1000).open(&drive).unwrap();
    let indices = |list: &[i32]| stream.clone_htod(list).unwrap();
    table.gather(&stream, &indices(&[523, 0, 7]), &mut out).unwrap();
    let rows = [523, 0, 7].map(|row| &data[row * 1000..][..1000]).concat();
    assert!(stream.clone_dtoh(&out).unwrap() == rows);
    rig::assert_fails(table.gather(&stream, &indices(&[1]), &mut out), "not 1 rows of 1000");
    table.gather_async(&stream, &indices(&[1, -2, 3]), &mut out).unwrap();
    rig::assert_fails(table.check(), "index -2, at position 1");
    assert_eq!(table.info().unwrap().path, Some(Path::Staged));
}

#[test]
#[ignore = "needs a GPU: run scripts/test-gpu.sh"]
fn rows_ranges_and_bytes_are_written_from_slices() -> Result<(), Box<dyn Error>> {
    let (stream, directory) = (CudaContext::new(0)?.new_stream()?, tempfile::tempdir()?);
    let drive = Drive::create(directory.path().join("new"), 8)?;
    let bytes = |text: &[u8]| stream.clone_htod(text);
    drive.write_from_device(&stream, &bytes(b"xyz")?, 2)?;
    let table = TableOptions::new(2).open(&drive)?;
    table.scatter(&stream, &stream.clone_htod(&[3u32, 0, 3])?, &bytes(b"aabbcc")?)?;
    let (offsets, lengths) = (stream.clone_htod(&[6i64, 0])?, stream.clone_htod(&[2i64, 5])?);
    let mut out = bytes(&[0; 7])?;
    drive.read_ranges(&stream, &offsets, &lengths, &mut out)?;
    assert_eq!(stream.clone_dtoh(&out)?, b"ccbbxyz");
    drive.write_ranges(&stream, &offsets, &lengths, &bytes(b"1234567")?)?;
    table.flush()?;
    assert_eq!(fs::read(directory.path().join("new"))?, b"34567\x0012");
    Ok(())
}
