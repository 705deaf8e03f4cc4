//! Kernel arguments that last only while the drive is lent.

use std::{fmt, marker::PhantomData};

use cudarc::driver::DeviceRepr;

use super::{Array, Buffer, queues::SharedLender};
use crate::{Result, gpu::sys, storage::array::sys::nvm_array};

/// The time in which kernels may use a drive. [`Queues::scope`](crate::Queues::scope) makes one.
///
/// A buffer that is given to it stays borrowed until its kernels have ended, so it cannot be freed
/// while it is in flight:
///
/// ```compile_fail,E0505
/// # fn f(queues: &mut nvm_gpu::Queues, mut buffer: nvm_gpu::Buffer) -> nvm_gpu::Result<()> {
/// queues.scope(|scope| {
///     let _argument = scope.buffer(&mut buffer);
///     drop(buffer);
///     Ok(())
/// })
/// # }
/// ```
///
/// Nor can an argument be kept for a later kernel:
///
/// ```compile_fail
/// # fn f(queues: &mut nvm_gpu::Queues) -> nvm_gpu::Result<()> {
/// let kept = queues.scope(|scope| nvm_gpu::Result::Ok(scope.drive()))?;
/// # Ok(())
/// # }
/// ```
pub struct Scope<'env> {
    drive: sys::nvm_drive,
    lender: SharedLender,
    /// Invariant, so that a borrow for `'env` cannot be cut short of the wait.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'env> {
    pub(super) fn new(drive: sys::nvm_drive, lender: SharedLender) -> Self {
        Self { drive, lender, env: PhantomData }
    }

    /// The drive, for a kernel on the queues' stream.
    pub fn drive(&self) -> DriveArg<'_> {
        DriveArg(self.drive, PhantomData)
    }

    /// A buffer of the same queues, for any number of the scope's kernels.
    pub fn buffer(&self, buffer: &'env mut Buffer) -> BufferArg<'_> {
        BufferArg(buffer.descriptor(), PhantomData)
    }

    /// An array, for any number of the scope's kernels. It is an error if other queues made it.
    pub fn array(&self, array: &'env Array) -> Result<ArrayArg<'_>> {
        Ok(ArrayArg(array.descriptor_for(&self.lender)?, PhantomData))
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

/// What a kernel takes as an `nvm::Array<T>`, for any `T`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct ArrayArg<'scope>(nvm_array, PhantomData<&'scope ()>);

/// What a kernel takes as an `nvm::Drive`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct DriveArg<'scope>(sys::nvm_drive, PhantomData<&'scope ()>);

/// What a kernel takes as an `nvm::Buffer`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct BufferArg<'scope>(sys::nvm_buffer, PhantomData<&'scope ()>);

// SAFETY: it has the layout of the header's structure, which is plain data.
unsafe impl DeviceRepr for DriveArg<'_> {}
// SAFETY: likewise.
unsafe impl DeviceRepr for BufferArg<'_> {}
// SAFETY: likewise.
unsafe impl DeviceRepr for ArrayArg<'_> {}
