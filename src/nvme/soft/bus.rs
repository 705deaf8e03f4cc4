//! The software controller's bus: an address space in which only what was mapped exists.
//!
//! An address is a window number above an offset. A scattered window has its pages in reverse order
//! with a hole after each, so code that assumes neighbours fails at once. Translation is
//! arithmetic, which keeps it fast and lets `emu-gpu` do the same.

use std::{any::Any, sync::Arc};

use crate::{Result, error, nvme::dma::BusAddr, units::Bytes};

/// The bits of a bus address below the window number.
pub const WINDOW_SHIFT: u32 = 44;
/// How many mappings can exist at once.
pub const WINDOWS: usize = 1024;

/// One mapping.
#[derive(Clone)]
pub struct Window {
    /// Where the backend finds the memory.
    pub address: u64,
    /// Where the CPU finds it, if it can.
    pub cpu_address: Option<u64>,
    /// The size: whole pages.
    pub bytes: u64,
    /// A page is 2^`page_shift` bytes.
    pub page_shift: u32,
    /// Whether the pages are apart on the bus.
    pub scattered: bool,
    /// Whether this is another device's memory.
    pub peer: bool,
    /// Keeps the memory allocated for as long as a command could touch it.
    pub owner: Arc<dyn Any + Send + Sync>,
}

/// The mappings at one moment. Whoever holds this keeps all their memory allocated.
#[derive(Clone, Default)]
pub struct BusMap {
    windows: Vec<Option<Window>>,
    /// Window numbers are used in turn, so that a stale address stays invalid for long.
    next: usize,
}

impl BusMap {
    /// Adds a window. Returns its number and the bus address of each page.
    pub(super) fn insert(&mut self, window: Window) -> Result<(usize, Vec<BusAddr>)> {
        if window.bytes > 1 << (WINDOW_SHIFT - 1) {
            return Err(error!(OutOfMemory, "cannot map {} at once", Bytes(window.bytes)));
        }
        let number = (self.next..self.next + WINDOWS)
            .map(|number| number % WINDOWS)
            .find(|&number| self.window(number).is_none())
            .ok_or_else(|| {
                error!(OutOfMemory, "the software controller already has {WINDOWS} mappings")
                    .with_help("use fewer, larger buffers")
            })?;
        let count = window.bytes >> window.page_shift;
        let pages = (0..count).map(|page| {
            let page = if window.scattered { 2 * (count - page) - 1 } else { page };
            BusAddr((number as u64 + 1) << WINDOW_SHIFT | page << window.page_shift)
        });
        let pages = pages.collect();
        self.windows.resize(self.windows.len().max(number + 1), None);
        self.windows[number] = Some(window);
        self.next = number + 1;
        Ok((number, pages))
    }

    pub(super) fn remove(&mut self, number: usize) {
        self.windows[number] = None;
    }

    /// The window with this number.
    pub fn window(&self, number: usize) -> Option<&Window> {
        self.windows.get(number)?.as_ref()
    }

    /// The window that holds `length` bytes at `bus`, all of them contiguous, and their offset in it.
    #[inline]
    pub(super) fn resolve(&self, bus: u64, length: u64) -> Option<(&Window, u64)> {
        let window = self.window(((bus >> WINDOW_SHIFT) as usize).checked_sub(1)?)?;
        let mut offset = bus & ((1 << WINDOW_SHIFT) - 1);
        if window.scattered {
            let size = 1 << window.page_shift;
            let (page, within) = (offset >> window.page_shift, offset & (size - 1));
            if page % 2 == 0 || within + length > size {
                return None;
            }
            offset = window.bytes.checked_sub((page / 2 + 1) << window.page_shift)? + within;
        }
        (offset + length <= window.bytes).then_some((window, offset))
    }

    /// The CPU's pointer to `length` bytes at `bus`.
    #[inline]
    pub(super) fn pointer(&self, bus: u64, length: u64) -> Option<*mut u8> {
        let (window, offset) = self.resolve(bus, length)?;
        Some((window.cpu_address? + offset) as *mut u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(scattered: bool) -> Window {
        let (address, owner) = (0x10000, Arc::new(()));
        let cpu_address = Some(address);
        Window {
            address,
            cpu_address,
            bytes: 3 << 12,
            page_shift: 12,
            scattered,
            peer: false,
            owner,
        }
    }

    #[test]
    fn scattered_pages_translate_and_their_neighbours_do_not() {
        let mut map = BusMap::default();
        let (_, pages) = map.insert(window(true)).unwrap();
        for (index, page) in pages.iter().enumerate() {
            assert_eq!(map.pointer(page.0 + 5, 4091), Some((0x10005 + (index << 12)) as *mut u8));
            assert_eq!(map.pointer(page.0 + 5, 4092), None);
            assert_eq!(map.pointer(page.0 + 4096, 1), None);
        }
        assert_eq!(map.pointer(pages[0].0 + 8192, 1), None);
        assert_eq!(map.pointer(0x10000, 1), None, "a virtual address is no bus address");
    }

    #[test]
    fn an_unmapped_address_stays_invalid_after_the_next_mapping() {
        let mut map = BusMap::default();
        let (number, pages) = map.insert(window(false)).unwrap();
        assert!(map.pointer(pages[0].0, 3 << 12).is_some());
        map.remove(number);
        map.insert(window(false)).unwrap();
        assert_eq!(map.pointer(pages[0].0, 1), None);
    }
}
