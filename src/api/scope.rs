//! Launches: the time in which kernels may use a drive, and their arguments.

use std::{
    fmt,
    marker::PhantomData,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use cudarc::driver::DeviceRepr;
use zerocopy::IntoBytes;

use super::{
    Array, Buffer, Queues,
    queues::{OwnStream, SharedState, with},
};
use crate::{
    Error, Result,
    cuda::Stream,
    engine::{array::sys::nvm_array, launch::LaunchState},
    error,
    queue::sys,
};

impl<S: OwnStream> Queues<S> {
    /// Lets the kernels that `launch` puts on the stream use the drive, and waits for them. Queues
    /// that have no stream wait for the default one.
    ///
    /// It is an error if any of their requests failed, whatever the kernels made of that; an error of
    /// `launch` itself comes first. However it ends, even by a panic, the drive then touches no
    /// buffer, and the queues serve the next scope.
    pub fn scope<'env, T, E: From<Error>>(
        &mut self,
        launch: impl for<'scope> FnOnce(&'scope Scope<'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.scope_with(true, launch)
    }

    /// A scope that does not wait, so that it may be captured in a CUDA graph. The buffers stay
    /// allocated for its kernels, and a failure is left for [`Queues::check`].
    pub fn scope_async<'env, T, E: From<Error>>(
        &mut self,
        launch: impl for<'scope> FnOnce(&'scope Scope<'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.scope_with(false, launch)
    }

    /// Waits for the launches that did not, and returns their first failure. If any is in a CUDA
    /// graph, it waits for the replays so far, and readies the graph for more replays.
    pub fn check(&self) -> Result<()> {
        with(&self.state, LaunchState::check)
    }

    fn scope_with<'env, T, E: From<Error>>(
        &mut self,
        waits: bool,
        launch: impl for<'scope> FnOnce(&'scope Scope<'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let stream = Stream(self.stream.stream().map_or(0, |stream| stream.cu_stream() as usize));
        // SAFETY: we hold the stream, and the default one is always there.
        unsafe { begin(&self.state, &[stream], waits) }?;
        let scope = Scope { drive: self.descriptor, state: self.state.clone(), env: PhantomData };
        // The panic is passed on below, so nobody sees what it left broken.
        let launched = panic::catch_unwind(AssertUnwindSafe(|| launch(&scope)));
        let ended = end(&self.state);
        let value = launched.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        ended?;
        Ok(value)
    }
}

/// # Safety
/// The streams must be live until the launch has ended.
unsafe fn begin(state: &SharedState, streams: &[Stream], waits: bool) -> Result<()> {
    let owner = (!waits).then(|| state.get()).transpose()?;
    // SAFETY: the caller's promise.
    with(state, |state| unsafe { state.begin(streams, owner) })
}

/// The wait for the lock cannot be interrupted, since that would leave the launch open.
fn end(state: &SharedState) -> Result<()> {
    state.get()?.lock().finish()
}

fn array_argument<'a>(state: &SharedState, array: &Array) -> Result<ArrayArg<'a>> {
    if !Arc::ptr_eq(state, &array.0.state) {
        return Err(error!(Usage, "these queues have no such array: it is another's"));
    }
    with(state, |state| Ok(ArrayArg(state.array(array.serial())?.descriptor(), PhantomData)))
}

impl Queues<()> {
    /// Lets any number of kernels on `streams` use the drive, until [`Queues::end`]. It fails if a
    /// launch has begun already, or if the file under one of the queues' arrays has changed.
    ///
    /// # Safety
    /// The streams must be live until the launch has ended.
    pub unsafe fn begin(&self, streams: &[Stream]) -> Result<DriveArg<'_>> {
        // SAFETY: the caller's promise.
        unsafe { begin(&self.state, streams, true) }
            .map(|()| DriveArg(self.descriptor, PhantomData))
    }

    /// Begins a launch whose `end` does not wait: see [`Queues::scope_async`].
    ///
    /// # Safety
    /// As for [`Queues::begin`].
    pub unsafe fn begin_async(&self, streams: &[Stream]) -> Result<DriveArg<'_>> {
        // SAFETY: the caller's promise.
        unsafe { begin(&self.state, streams, false) }
            .map(|()| DriveArg(self.descriptor, PhantomData))
    }

    /// Waits for those streams, and returns as [`Queues::scope`] does.
    pub fn end(&self) -> Result<()> {
        end(&self.state)
    }

    /// Whether a launch has begun and not ended.
    pub fn in_launch(&self) -> Result<bool> {
        with(&self.state, |state| Ok(state.in_launch()))
    }

    /// An array, for any of the queues' launches. It is an error if it is closed or another's.
    pub fn array_arg<'a>(&self, array: &'a Array) -> Result<ArrayArg<'a>> {
        array_argument(&self.state, array)
    }
}

impl Buffer<()> {
    /// The buffer, for any launch of its queues.
    pub fn arg(&self) -> BufferArg<'_> {
        BufferArg(self.descriptor, PhantomData)
    }
}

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
/// ```compile_fail,E0521
/// # fn f(queues: &mut nvm_gpu::Queues) -> nvm_gpu::Result<()> {
/// let mut kept = None;
/// queues.scope(|scope| Ok(kept = Some(scope.drive())))
/// # }
/// ```
pub struct Scope<'env> {
    drive: sys::nvm_drive,
    state: SharedState,
    /// Invariant, so that a borrow for `'env` cannot be cut short of the wait.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'env> {
    /// The drive, for a kernel on the queues' stream.
    pub fn drive(&self) -> DriveArg<'_> {
        DriveArg(self.drive, PhantomData)
    }

    /// A buffer of the same queues, for any number of the scope's kernels.
    pub fn buffer(&self, buffer: &'env mut Buffer) -> BufferArg<'_> {
        BufferArg(buffer.descriptor, PhantomData)
    }

    /// An array, for any number of the scope's kernels. It is an error if other queues made it.
    pub fn array(&self, array: &'env Array) -> Result<ArrayArg<'_>> {
        array_argument(&self.state, array)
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

macro_rules! kernel_arguments {
    ($($name:ident)*) => {$(
        impl $name<'_> {
            /// The C structure that a kernel takes by value.
            pub fn as_bytes(&self) -> &[u8] {
                self.0.as_bytes()
            }
        }

        // SAFETY: it has the layout of the header's structure, which is plain data.
        unsafe impl DeviceRepr for $name<'_> {}
    )*};
}
kernel_arguments!(DriveArg BufferArg ArrayArg);
