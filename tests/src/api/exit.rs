//! Writes that are still under way when a program exits.

use std::{process, sync::Arc};

use nvm_gpu::{OpenOptions, internals::cuda::Device, raw::Stream};

use super::tables::{Batch, blocks_of};
use crate::files::sandbox::exiting;

on_simulator_and_gpu![unchecked_scatters_arrive, an_uncollected_failure_is_printed];

const ROWS: usize = 2000;

fn scatter_and_exit(device: &Arc<dyn Device>, name: &str) -> ! {
    let table = blocks_of(&OpenOptions::new().write(true).open(name).unwrap());
    let batch = Batch::new(device, &Vec::from_iter(0..ROWS as i64));
    for word in [1, u64::MAX] {
        batch.fill_rows(word);
        batch.scatter(&table, Stream(0), false).unwrap();
    }
    process::exit(0)
}

fn unchecked_scatters_arrive(device: &Arc<dyn Device>) {
    let ended = exiting(&[0; ROWS * 512], |path| scatter_and_exit(device, path));
    assert!(ended.content == [0xff; ROWS * 512]);
    assert_eq!(ended.errors, "");
}

fn an_uncollected_failure_is_printed(device: &Arc<dyn Device>) {
    let errors = exiting(&[], |_| scatter_and_exit(device, "emu:error-lba=9")).errors;
    assert_eq!(errors.matches("write at block").count(), 1, "{errors}");
}
