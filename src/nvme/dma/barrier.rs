//! Ordering memory against a device.
//!
//! On Arm, C++'s and Rust's fences cover the inner shareable domain, which need not include a PCIe device.
//! These cover the outer one, as Linux's `dma_mb` and `dma_rmb` do.

/// Orders our loads and stores of DMA memory before a store to a register.
#[inline]
pub fn barrier() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no memory and no register.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
    // x86 never lets an uncached store pass an earlier access, so only the compiler must be stopped.
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(if cfg!(target_arch = "x86_64") {
        std::sync::atomic::Ordering::Release
    } else {
        std::sync::atomic::Ordering::SeqCst
    });
}

/// Orders a load of a completion or a register before our later loads and stores of DMA memory.
#[inline]
pub fn read_barrier() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no memory and no register.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
    // x86 lets nothing pass an earlier load, so there this only stops the compiler.
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
}
