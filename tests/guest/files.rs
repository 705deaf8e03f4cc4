//! For the guests: reads FILEs by every call of the library, as one drive, and writes what it got to OUT.
//! It prints the path and its reason. One file is opened by its name, and several are joined.

use std::{env, error::Error, fs};

use nvm_gpu::{
    Drive, FilePart, OpenOptions, TableOptions,
    internals::{
        cuda::{DeviceMemory, Stream},
        dma::Length,
    },
    raw::{Gpu, Indices, Output, Runs},
};
use nvm_gpu_sim::Simulator;

const ROW: u64 = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, out, paths @ ..] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-files OUT FILE...".into());
    };
    let lengths =
        paths.iter().map(|it| Ok(fs::metadata(it)?.len())).collect::<std::io::Result<Vec<_>>>()?;
    let parts: Vec<_> =
        paths.iter().zip(&lengths).map(|(path, &bytes)| FilePart::new(path, 0..bytes)).collect();
    let (drive, starts) = match paths {
        [one] => (Drive::open(one)?, vec![0]),
        _ => OpenOptions::new().join(&parts)?,
    };
    let (device, total) = (Simulator::with_threads(1), lengths.iter().sum());
    let memory = DeviceMemory::new(&device, Length(total))?;
    let output = || Output::device(Gpu::from_device(device.clone()), Stream(0), memory.address());

    let places = (0..paths.len()).map(|file| lengths[..file].iter().sum());
    let run = |((offsets, &length), place)| Runs { offsets, length, place };
    let runs: Vec<_> = starts.chunks(1).zip(&lengths).zip(places).map(run).collect();
    // SAFETY: the memory is the device's and has room for every file, and the call waits.
    unsafe { drive.load_raw(&runs, output(), |_, _| Ok(())) }?;
    let loaded = memory.to_vec::<u8>(0, total as usize)?;

    let rows: Vec<_> = (0..lengths[0] / ROW).rev().step_by(97).collect();
    let (list, count) = (DeviceMemory::with(&device, &rows)?, rows.len() as u64);
    let indices = Indices {
        address: list.address(),
        count,
        stride: 8,
        bytes: 8,
        signed: false,
        padding: None,
    };
    let row = |&row: &u64| &loaded[(row * ROW) as usize..][..ROW as usize];
    let wanted = rows.iter().flat_map(row).copied().collect::<Vec<_>>();
    for cache in [None, Some(256 << 10)] {
        let mut options = TableOptions::new(ROW);
        cache.map(|bytes| options.cache(bytes));
        let table = options.offset(starts[0]).rows(lengths[0] / ROW).open(&drive)?;
        memory.fill(0, count * ROW, 0xee)?;
        // SAFETY: as above.
        unsafe { table.gather_raw(indices, output(), true) }?;
        assert!(memory.to_vec::<u8>(0, wanted.len())? == wanted, "the gather read other data");
    }
    let info = drive.info()?;
    let path = info.path.map_or("none".into(), |path| path.to_string());
    println!("{path}: {}; {}", info.reason, info.warnings.join("; "));
    Ok(fs::write(out, loaded)?)
}
