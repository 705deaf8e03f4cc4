//! Ordering memory against a device's registers.

/// Orders our loads and stores of DMA memory before a store to a register. A C++ fence covers only
/// other CPUs on Arm, and x86 never lets an uncached store pass an earlier access.
#[inline]
pub fn barrier() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no memory and no register.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(if cfg!(target_arch = "x86_64") {
        std::sync::atomic::Ordering::Release
    } else {
        std::sync::atomic::Ordering::SeqCst
    });
}
