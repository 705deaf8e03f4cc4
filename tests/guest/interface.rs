//! For the guests: writes a file to an odd byte of a drive as a program would, and gathers it back
//! through the CPU's queue and with the CPU simulator's kernel.

use std::{env, error::Error, fs};

use nvm_gpu::{
    OpenOptions, TableOptions,
    internals::{
        cuda::{DeviceMemory, Stream},
        dma::Length,
    },
    raw::{Gpu, Indices, Output},
};
use nvm_gpu_sim::Simulator;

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
    let device = Simulator::with_threads(1);
    let list = DeviceMemory::with(&device, &INDICES)?;
    let count = INDICES.len() as u64;
    let indices = Indices {
        address: list.address(),
        count,
        stride: 8,
        bytes: 8,
        signed: false,
        padding: None,
    };
    for size in sizes {
        let size: u64 = size.parse()?;
        let out = DeviceMemory::new(&device, Length(count * size))?;
        let table =
            TableOptions::new(size).offset(OFFSET).rows(data.len() as u64 / size).open(&drive)?;
        let output = Output::device(Gpu::from_device(device.clone()), Stream(0), out.address());
        // SAFETY: the memory is the device's, and the call waits for the kernel.
        unsafe { table.gather_raw(indices, output, true) }?;
        table.close()?;
        let wanted = INDICES.map(|row| &data[(row * size) as usize..][..size as usize]).concat();
        assert!(out.to_vec::<u8>(0, wanted.len())? == wanted, "rows of {size} bytes differ");
    }
    Ok(())
}
