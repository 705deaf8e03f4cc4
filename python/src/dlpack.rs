//! DLPack's structures, and the capsules in which libraries hand them to each other.

use std::{
    ffi::{CStr, c_void},
    ptr,
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*};

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const CUDA_MANAGED: i32 = 13;

pub const INT: u8 = 0;
pub const UINT: u8 = 1;

const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DlTensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    /// In items. Null stands for a compact array in C's order.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
struct Managed {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut c_void)>,
}

#[repr(C)]
struct ManagedVersioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut c_void)>,
    flags: u64,
    tensor: DlTensor,
}

/// Another library's tensor, which lives until this is dropped.
pub struct Imported {
    pub tensor: DlTensor,
    /// Whether writing it changes the caller's array.
    pub writable: bool,
    managed: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut c_void)>,
}

// SAFETY: DLPack lets any thread call the deleter, with or without the GIL.
unsafe impl Send for Imported {}
// SAFETY: a shared one is only read.
unsafe impl Sync for Imported {}

/// What is in `capsule`, if it is a capsule with this name.
///
/// # Safety
/// `capsule` must be a live object, and this thread must hold the GIL.
unsafe fn contents(capsule: *mut ffi::PyObject, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the caller's promise. The first call takes any object, and raises nothing.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))
    }
}

impl Imported {
    /// Takes over what `__dlpack__` returned.
    pub fn take(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = capsule.as_ptr();
        // SAFETY: a capsule's name says what it holds. Renaming it, to a static string, is how DLPack
        // passes on the duty to call the deleter.
        unsafe {
            if let Some(managed) = contents(capsule, PLAIN) {
                let Managed { tensor, deleter, .. } = *managed.cast();
                ffi::PyCapsule_SetName(capsule, c"used_dltensor".as_ptr());
                return Ok(Self { tensor, writable: true, managed, deleter });
            }
            let Some(managed) = contents(capsule, VERSIONED) else {
                return Err(PyBufferError::new_err("__dlpack__ gave no unused DLPack capsule"));
            };
            let major = *managed.cast::<u32>();
            if major != 1 {
                return Err(PyBufferError::new_err(format!("DLPack {major} is not supported")));
            }
            let ManagedVersioned { tensor, deleter, flags, .. } = *managed.cast();
            ffi::PyCapsule_SetName(capsule, c"used_dltensor_versioned".as_ptr());
            Ok(Self { tensor, writable: flags & (READ_ONLY | IS_COPY) == 0, managed, deleter })
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: we took the tensor over, and this is its one release.
            unsafe { deleter(self.managed) }
        }
    }
}

/// The deleter is given the address of the first field.
#[repr(C)]
struct Exported {
    managed: Managed,
    shape: i64,
    stride: i64,
    _memory: Box<dyn Send + Sync>,
}

unsafe extern "C" fn delete_exported(exported: *mut c_void) {
    // SAFETY: `export` made the box, and DLPack calls this once.
    drop(unsafe { Box::from_raw(exported.cast::<Exported>()) });
}

unsafe extern "C" fn destroy_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL. If the name is unchanged, nobody took the tensor over.
    unsafe {
        if let Some(exported) = contents(capsule, PLAIN) {
            delete_exported(exported);
        }
    }
}

/// A capsule for `bytes` at `address`, on a GPU or else in the host, which `memory` keeps.
pub fn export(
    py: Python<'_>,
    address: u64,
    bytes: u64,
    gpu: Option<u32>,
    memory: Box<dyn Send + Sync>,
) -> PyResult<Bound<'_, PyAny>> {
    let tensor = DlTensor {
        data: address as *mut c_void,
        device_type: if gpu.is_some() { CUDA } else { CPU },
        device_id: gpu.unwrap_or(0) as i32,
        ndim: 1,
        code: UINT,
        bits: 8,
        lanes: 1,
        shape: ptr::null(),
        strides: ptr::null(),
        byte_offset: 0,
    };
    let managed = Managed { tensor, context: ptr::null_mut(), deleter: Some(delete_exported) };
    let exported = Exported { managed, shape: bytes as i64, stride: 1, _memory: memory };
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the box stays where it is until the deleter frees it, and the name is static.
    unsafe {
        (*exported).managed.tensor.shape = &raw const (*exported).shape;
        (*exported).managed.tensor.strides = &raw const (*exported).stride;
        let capsule = ffi::PyCapsule_New(exported.cast(), PLAIN.as_ptr(), Some(destroy_capsule));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete_exported(exported.cast()))
    }
}
