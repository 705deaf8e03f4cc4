//! The capsules in which libraries hand each other DLPack's tensors.

use std::{
    ffi::{CStr, c_void},
    ptr,
};

use dlpark::{
    DlpackFlags,
    ffi::{
        DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor,
        DLManagedTensorVersioned, DLTensor,
    },
};
use pyo3::{exceptions::PyBufferError, ffi, prelude::*};

const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

/// The structure that a capsule held, which has the tensor's deleter.
enum Managed {
    Plain(*mut DLManagedTensor),
    Versioned(*mut DLManagedTensorVersioned),
}

/// Another library's tensor, which lives until this is dropped.
pub struct Imported {
    pub tensor: DLTensor,
    /// Whether writing it changes the caller's array.
    pub writable: bool,
    managed: Managed,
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
                let managed = managed.cast::<DLManagedTensor>();
                ffi::PyCapsule_SetName(capsule, c"used_dltensor".as_ptr());
                return Ok(Self {
                    tensor: (*managed).dl_tensor,
                    writable: true,
                    managed: Managed::Plain(managed),
                });
            }
            let Some(managed) = contents(capsule, VERSIONED) else {
                return Err(PyBufferError::new_err("__dlpack__ gave no unused DLPack capsule"));
            };
            let major = *managed.cast::<u32>();
            if major != 1 {
                return Err(PyBufferError::new_err(format!("DLPack {major} is not supported")));
            }
            let DLManagedTensorVersioned { dl_tensor: tensor, flags, .. } = *managed.cast();
            ffi::PyCapsule_SetName(capsule, c"used_dltensor_versioned".as_ptr());
            let writable = !flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
            Ok(Self { tensor, writable, managed: Managed::Versioned(managed.cast()) })
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: we took the tensor over, and this is its one release.
        unsafe {
            match self.managed {
                Managed::Plain(managed) => (*managed).deleter.map(|delete| delete(managed)),
                Managed::Versioned(managed) => (*managed).deleter.map(|delete| delete(managed)),
            };
        }
    }
}

/// The deleter is given the address of the first field.
#[repr(C)]
struct Exported {
    managed: DLManagedTensor,
    shape: i64,
    stride: i64,
    _memory: Box<dyn Send + Sync>,
}

unsafe extern "C" fn delete_exported(exported: *mut DLManagedTensor) {
    // SAFETY: `export` made the box, and DLPack calls this once.
    drop(unsafe { Box::from_raw(exported.cast::<Exported>()) });
}

unsafe extern "C" fn destroy_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL. If the name is unchanged, nobody took the tensor over.
    unsafe {
        if let Some(exported) = contents(capsule, PLAIN) {
            delete_exported(exported.cast());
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
    let device_type = if gpu.is_some() { DLDeviceType::CUDA } else { DLDeviceType::CPU };
    let dl_tensor = DLTensor {
        data: address as *mut c_void,
        device: DLDevice { device_type, device_id: gpu.unwrap_or(0) as i32 },
        ndim: 1,
        dtype: DLDataType { code: DLDataTypeCode::UINT, bits: 8, lanes: 1 },
        shape: ptr::null_mut(),
        strides: ptr::null_mut(),
        byte_offset: 0,
    };
    let managed =
        DLManagedTensor { dl_tensor, manager_ctx: ptr::null_mut(), deleter: Some(delete_exported) };
    let exported = Exported { managed, shape: bytes as i64, stride: 1, _memory: memory };
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the box stays where it is until the deleter frees it, and the name is static.
    unsafe {
        (*exported).managed.dl_tensor.shape = &raw mut (*exported).shape;
        (*exported).managed.dl_tensor.strides = &raw mut (*exported).stride;
        let capsule = ffi::PyCapsule_New(exported.cast(), PLAIN.as_ptr(), Some(destroy_capsule));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete_exported(exported.cast()))
    }
}
