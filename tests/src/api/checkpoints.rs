//! Checkpoints: saved from any memory, listed, and loaded into any memory.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc, thread};

use nvm_gpu::{
    Checkpoint, Drive, NewTensor,
    internals::cuda::{Device, DeviceMemory},
    raw::{Gpu, Input, Output, Stream, Strided, format::Found},
};

use crate::rig;

on_simulator_and_gpu![tensors_of_the_gpu_and_the_host_are_saved_and_loaded_whole_or_sliced];

fn bytes<'a>(name: &'a str, shape: &'a [u64]) -> NewTensor<'a> {
    NewTensor { name, dtype: "uint8".parse().unwrap(), shape }
}

fn save_one(path: &Path, name: &str, data: &[u8]) {
    Checkpoint::save(path, &[(bytes(name, &[data.len() as u64]), data)], None).unwrap();
}

fn tensors_of_the_gpu_and_the_host_are_saved_and_loaded_whole_or_sliced(device: &Arc<dyn Device>) {
    // More than all the buffers of a save, and no multiple of one.
    const ROWS: u64 = 40_001;
    const ROW: u64 = 1000;
    let (large, small) = (rig::random_bytes(1, (ROWS * ROW) as usize), rig::random_bytes(2, 7));
    let (gpu, on_gpu) = (Gpu::from_device(device.clone()), DeviceMemory::with(device, &large));
    let (folder, on_gpu) = (tempfile::tempdir().unwrap(), on_gpu.unwrap());
    let path = folder.path().join("model.safetensors");
    let metadata = BTreeMap::from([("step".to_string(), "5".to_string())]);
    let tensors = [
        (bytes("large", &[ROWS, ROW]), Input::device(gpu.clone(), Stream(0), on_gpu.address())),
        (bytes("a small one", &[7]), Input::host(small.as_ptr() as u64)),
    ];
    // SAFETY: each input has its tensor's bytes.
    unsafe { Checkpoint::save_raw(&path, &tensors, Some(&metadata)) }.unwrap();

    let (checkpoint, file) = (Checkpoint::open(folder.path()).unwrap(), fs::read(&path).unwrap());
    assert_eq!(checkpoint.metadata(), Some(&metadata));
    for (name, wanted) in [("large", &large), ("a small one", &small)] {
        let tensor = checkpoint.tensor(name).unwrap();
        assert_eq!(*tensor.file, *path);
        assert!(file[tensor.offset as usize..][..tensor.length as usize] == **wanted);
    }
    let offset = checkpoint.offset_of(checkpoint.tensor("large").unwrap());
    let every_other_column = vec![(ROWS, ROW as i64), (ROW / 2, 2)];
    for (array, wanted) in [
        (checkpoint.whole("large", 0, ROWS * ROW).unwrap(), large.clone()),
        (
            Strided { offset, item_size: 1, dimensions: every_other_column, place: 0 },
            Vec::from_iter(large.iter().copied().step_by(2)),
        ),
    ] {
        let memory = DeviceMemory::with(device, &vec![0u8; wanted.len()]).unwrap();
        let out = Output::device(gpu.clone(), Stream(0), memory.address());
        // SAFETY: the memory has room for the array.
        unsafe { checkpoint.load_raw(&[array], out, |_, _| Ok(())) }.unwrap();
        assert!(memory.to_vec::<u8>(0, wanted.len()).unwrap() == wanted);
    }
}

#[test]
fn an_open_checkpoint_keeps_its_values_through_a_save() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    save_one(&path, "w", &[1, 2, 3]);
    for opened in [&path, folder.path()].map(Checkpoint::open) {
        save_one(&path, "longer name", &[9; 50]);
        let mut found = [0u8; 3];
        opened.unwrap().load_host("w", &mut found).unwrap();
        assert_eq!(found, [1, 2, 3]);
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model-00001-of-00002.safetensors");
    let short = Checkpoint::save(&path, &[(bytes("w", &[4]), &[1, 2, 3])], None);
    rig::assert_fails(short, "has 4 bytes, and its data 3");
    assert!(!path.exists());
    save_one(&path, "w", &[1, 2, 3]);
    rig::assert_fails(Checkpoint::open(folder.path()), "lacks model-00002-of-00002");
    let checkpoint = Checkpoint::open(&path).unwrap();
    rig::assert_fails(checkpoint.load_host("w", &mut [0u8; 4]), "has 3 bytes, and the output 4");
    rig::assert_fails(checkpoint.table("x"), "has no tensor \"x\"; it has 1: w");
    fs::write(&path, b"GGUF\x03\0\0\0").unwrap();
    rig::assert_fails(Checkpoint::open(&path), "GGUF");
}

#[test]
fn a_drive_parses_its_header_once_for_all_threads() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    save_one(&path, "w", &[1]);
    // A file that was written just now may be written again with no new time.
    thread::sleep(std::time::Duration::from_millis(50));
    let drive = Drive::open(&path).unwrap();
    let contents = || match drive.header().unwrap() {
        Found::Contents(contents) => contents,
        _ => panic!("it is a safetensors file"),
    };
    let first = thread::scope(|threads| threads.spawn(contents).join().unwrap());
    assert!(Arc::ptr_eq(&first, &contents()));
}
