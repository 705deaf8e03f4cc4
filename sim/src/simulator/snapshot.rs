//! A pin at its worst, for tests: it goes on showing the file's old bytes after any change.

use std::{ffi::c_void, ops::Range, ptr, sync::Arc};

use nvm_gpu::internals::dma::HostMemory;

/// A copy that has taken the place of a part of a file's mapping, until this is dropped.
pub struct Snapshot {
    place: usize,
    /// A second mapping of that part.
    original: usize,
    bytes: usize,
    _memory: Arc<HostMemory>,
}

/// # Safety
/// Both must be mappings of `bytes` from which nothing borrows.
unsafe fn replace(place: *mut c_void, with: *mut c_void, bytes: usize) {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the caller's promise.
    assert_eq!(unsafe { libc::mremap(with, bytes, bytes, flags, place) }, place);
}

impl Snapshot {
    pub fn over(memory: &Arc<HostMemory>, Range { start, end }: Range<u64>) -> Self {
        let (place, bytes) = (memory.pointer(start, end - start).cast(), (end - start) as usize);
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the range is inside the mapping. An old size of zero makes a second mapping of it.
        unsafe {
            let original = libc::mremap(place, 0, bytes, libc::MREMAP_MAYMOVE);
            let copy = libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0);
            assert!(original != libc::MAP_FAILED && copy != libc::MAP_FAILED);
            // Unlike a plain copy, this raises no SIGBUS if the file is truncated meanwhile.
            let [to, from] = [copy, place].map(|iov_base| libc::iovec { iov_base, iov_len: bytes });
            libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0);
            replace(place, copy, bytes);
            Self {
                place: place as usize,
                original: original as usize,
                bytes,
                _memory: memory.clone(),
            }
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // SAFETY: `over` made both mappings.
        unsafe { replace(self.place as _, self.original as _, self.bytes) };
    }
}
