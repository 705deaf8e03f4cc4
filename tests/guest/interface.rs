//! For the guests: writes a file to an odd byte of a drive as a program would, and gathers it back
//! through the CPU's queue and with the host build's kernel.

use std::{env, error::Error, fs};

use nvm_gpu::{
    OpenOptions,
    dma::Length,
    gpu::{DeviceMemory, StreamHandle, host::HostDevice},
    storage::{Handle, HandleOptions, Indices, Rows, Selection},
};

const OFFSET: u64 = 1001;
const INDICES: [u64; 5] = [9, 0, 4, 9, 1];

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, file, sizes @ ..] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-interface DRIVE FILE ROW_BYTES...".into());
    };
    let (drive, data) = (OpenOptions::new().write(true).open(name)?, fs::read(file)?);
    drive.write_at(&data, OFFSET)?;
    drive.flush()?;
    let mut found = vec![0; data.len()];
    drive.read_at(&mut found, OFFSET)?;
    assert!(found == data, "the CPU read other data");
    drop(drive);

    let handle = Handle::open(name.as_ref(), &HandleOptions::default())?;
    let device = HostDevice::with_threads(1);
    let list = DeviceMemory::with(&device, &INDICES)?;
    let count = INDICES.len() as u64;
    let indices = Indices { address: list.address(), count, stride: 8, bytes: 8, signed: false };
    for size in sizes {
        let size: u64 = size.parse()?;
        let out = DeviceMemory::new(&device, Length(count * size))?;
        let rows = Rows { offset: OFFSET, row_bytes: size, count: data.len() as u64 / size };
        let selection = Selection {
            cache: None,
            rows,
            indices: Some(indices),
            out: out.address(),
            out_stride: size,
        };
        let (stream, nothing) = (StreamHandle::default(), Box::new(()));
        // SAFETY: the memory is the device's, and the call waits for the kernel.
        unsafe { handle.gather_on_gpu(&device, stream, &selection, nothing, Some(&mut || false)) }?;
        let wanted = INDICES.map(|row| &data[(row * size) as usize..][..size as usize]).concat();
        assert!(out.to_vec::<u8>(0, wanted.len())? == wanted, "rows of {size} bytes differ");
    }
    Ok(())
}
