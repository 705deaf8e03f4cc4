//! Files with headers: listing, loading and saving their tensors, and opening one as a table.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{CString, OsStr, c_char, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    ptr::{self, NonNull},
};

use nvm_gpu::{Error, ErrorKind, NewTensor, Result, Table};
use parking_lot::Mutex;

use crate::{
    batch::Batch,
    boundary::{address, give, guarded, hand_over, items, required, sized, usage},
    handle::{parse, text},
    sys::{self, nvm_drive_options, nvm_result, nvm_tensor, nvm_tensor_info},
};

/// An open checkpoint, and the strings that its caller has been given.
pub struct Checkpoint {
    open: nvm_gpu::Checkpoint,
    names: Vec<CString>,
    strings: Mutex<HashMap<Vec<u8>, CString>>,
}

fn c_string(bytes: &[u8]) -> Result<CString> {
    let has_zero =
        |_| format!("{:?} has a zero byte, which C's strings cannot", OsStr::from_bytes(bytes));
    CString::new(bytes).map_err(|cause| Error::new(ErrorKind::Invalid, has_zero(cause)))
}

impl Checkpoint {
    /// A copy of `bytes` that lasts as long as the checkpoint.
    fn string(&self, bytes: &[u8]) -> Result<*const c_char> {
        Ok(self.strings.lock().entry(bytes.into()).or_insert(c_string(bytes)?).as_ptr())
    }
}

/// # Safety
/// `pointer` must be null or a string.
unsafe fn utf8<'a>(what: &str, pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let given = unsafe { text(what, NonNull::new(pointer.cast_mut())) }?;
    given.to_str().ok_or_else(|| usage(format!("`{what}` is not UTF-8")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_checkpoint_open(
    path: Option<NonNull<c_char>>,
    variant: *const c_char,
    options: Option<NonNull<nvm_drive_options>>,
    checkpoint: Option<&mut MaybeUninit<*mut Checkpoint>>,
) -> nvm_result {
    // SAFETY: the caller passes strings, and an `nvm_drive_options`.
    let open = || unsafe {
        let options = parse(options.map(|it| sized(it)).transpose()?.unwrap_or_default())?;
        let variant = (!variant.is_null()).then(|| utf8("variant", variant)).transpose()?;
        let open = options.checkpoint(text("path", path)?, variant)?;
        let names = open.names().map(|name| c_string(name.as_bytes())).collect::<Result<_>>()?;
        Ok(Checkpoint { open, names, strings: Mutex::default() })
    };
    guarded(|| give(required("checkpoint", checkpoint)?, open))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_checkpoint_close(checkpoint: Option<Box<Checkpoint>>) -> nvm_result {
    guarded(|| checkpoint.map_or(Ok(()), |checkpoint| checkpoint.open.drive().close()))
}

#[unsafe(no_mangle)]
extern "C" fn nvm_checkpoint_name(checkpoint: Option<&Checkpoint>, number: u64) -> *const c_char {
    checkpoint
        .and_then(|it| it.names.get(number as usize))
        .map_or(ptr::null(), |name| name.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_checkpoint_metadata(
    checkpoint: Option<&Checkpoint>,
    key: *const c_char,
) -> *const c_char {
    let find = || {
        // SAFETY: the caller passes a string.
        let (checkpoint, key) = (checkpoint?, unsafe { utf8("key", key) }.ok()?);
        checkpoint.string(checkpoint.open.metadata()?.get(key)?.as_bytes()).ok()
    };
    find().unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_checkpoint_info(
    checkpoint: Option<&Checkpoint>,
    name: *const c_char,
    info: Option<NonNull<nvm_tensor_info>>,
) -> nvm_result {
    // SAFETY: the caller passes a string, and an `nvm_tensor_info`.
    guarded(|| unsafe {
        let checkpoint = required("checkpoint", checkpoint)?;
        let tensor = checkpoint.open.tensor(utf8("name", name)?)?;
        let dtype = checkpoint.string(tensor.dtype.name().as_bytes())?;
        let file = checkpoint.string(tensor.file.as_os_str().as_bytes())?;
        let (shape, rank) = (tensor.shape.as_ptr(), tensor.shape.len() as u64);
        let (offset, length) = (tensor.offset, tensor.length);
        hand_over("info", info, |size| nvm_tensor_info {
            size,
            dtype,
            shape,
            rank,
            file,
            offset,
            length,
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_checkpoint_table(
    checkpoint: Option<&Checkpoint>,
    name: *const c_char,
    cache_bytes: u64,
    table: Option<&mut MaybeUninit<*mut Table>>,
) -> nvm_result {
    let open = || {
        let checkpoint = &required("checkpoint", checkpoint)?.open;
        // SAFETY: the caller passes a string.
        let mut options = checkpoint.table_options(unsafe { utf8("name", name) }?)?;
        if cache_bytes != 0 {
            options.cache(cache_bytes);
        }
        options.open(checkpoint.drive())
    };
    guarded(|| give(required("table", table)?, open))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_checkpoint_load(
    checkpoint: Option<&Checkpoint>,
    tensors: *const nvm_tensor,
    count: u64,
    flags: u32,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller passes that many tensors, each with room for its `bytes`, and a live stream.
    guarded(|| unsafe {
        let (checkpoint, mut arrays) = (&required("checkpoint", checkpoint)?.open, Vec::new());
        for tensor in items("tensors", tensors, count)? {
            let (name, bytes) = (utf8("name", tensor.name)?, tensor.bytes);
            arrays.push(checkpoint.whole(
                name,
                address("data", NonNull::new(tensor.data), bytes == 0)?,
                bytes,
            )?);
        }
        let out = Batch::new(flags, sys::NVM_GATHER_HOST, 0, count)?.memory(0, stream)?;
        checkpoint.load_raw(&arrays, out, |_, _| Ok(()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvm_checkpoint_save(
    path: Option<NonNull<c_char>>,
    tensors: *const nvm_tensor,
    count: u64,
    mut metadata: *const *const c_char,
    flags: u32,
    stream: *mut c_void,
) -> nvm_result {
    // SAFETY: the caller passes a string, that many tensors with their shapes and `bytes`, a list of strings that
    // ends with null, and a live stream.
    guarded(|| unsafe {
        let (batch, mut inputs) = (Batch::new(flags, sys::NVM_GATHER_HOST, 0, count)?, Vec::new());
        for given in items("tensors", tensors, count)? {
            let (name, dtype) = (utf8("name", given.name)?, utf8("dtype", given.dtype)?.parse()?);
            let tensor = NewTensor { name, dtype, shape: items("shape", given.shape, given.rank)? };
            tensor.check_length(given.bytes)?;
            let data = address("data", NonNull::new(given.data), given.bytes == 0)?;
            inputs.push((tensor, batch.memory(data, stream)?));
        }
        let mut pairs = (!metadata.is_null()).then(BTreeMap::new);
        while let Some(pairs) = pairs.as_mut().filter(|_| !metadata.read().is_null()) {
            let key = utf8("a key of the metadata", metadata.read())?;
            pairs.insert(
                key.into(),
                utf8("a value of the metadata", metadata.add(1).read())?.into(),
            );
            metadata = metadata.add(2);
        }
        nvm_gpu::Checkpoint::save_raw(text("path", path)?, &inputs, pairs.as_ref())
    })
}
