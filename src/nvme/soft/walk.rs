//! From a command's PRPs to the memory they name, refusing all that a drive may refuse.

use super::BusMap;
use crate::{
    file::Segment,
    nvme::spec::{PAGE, Prps, Status},
};

/// Replaces `segments` with the `length` bytes that `prps` name. Neighbours in memory are merged.
pub fn walk(
    map: &BusMap,
    prps: Prps,
    length: u64,
    segments: &mut Vec<Segment>,
) -> Result<(), Status> {
    segments.clear();
    let pointer = |bus: u64, length: u64, alignment: u64| {
        if bus & (alignment - 1) != 0 {
            return Err(Status::PRP_OFFSET_INVALID);
        }
        map.pointer(bus, length).ok_or(Status::TRANSFER_ERROR)
    };
    let list_entry = |bus: u64| {
        // SAFETY: the map keeps these eight aligned bytes allocated.
        pointer(bus, 8, 8).map(|entry| unsafe { entry.cast::<u64>().read_volatile() })
    };
    let mut add = |bus: u64, length: u64, alignment: u64| {
        let (start, length) = (pointer(bus, length, alignment)?, length as usize);
        match segments.last_mut() {
            Some(last) if last.start.wrapping_add(last.length) == start => last.length += length,
            _ => segments.push(Segment { start, length }),
        }
        Ok(())
    };

    let first = length.min(PAGE - prps.first % PAGE);
    add(prps.first, first, 4)?;
    let mut left = length - first;
    if left <= PAGE {
        return if left == 0 { Ok(()) } else { add(prps.second, left, PAGE) };
    }
    let mut slot = prps.second;
    while left > 0 {
        if slot % PAGE == PAGE - 8 && left > PAGE {
            slot = list_entry(slot)?;
            if !slot.is_multiple_of(PAGE) {
                return Err(Status::PRP_OFFSET_INVALID);
            }
        }
        add(list_entry(slot)?, left.min(PAGE), PAGE)?;
        left -= left.min(PAGE);
        slot += 8;
    }
    Ok(())
}

/// Copies `data`, which is as long as the segments together, into them.
///
/// # Safety
/// The segments' memory must be allocated.
pub unsafe fn scatter(mut data: &[u8], segments: &[Segment]) {
    for segment in segments {
        let part;
        (part, data) = data.split_at(segment.length);
        // SAFETY: the caller's promise; no slice of DMA memory exists for `part` to overlap.
        unsafe { segment.start.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
    }
}

/// Replaces `data` with the segments' bytes.
///
/// # Safety
/// The segments' memory must be allocated.
pub unsafe fn gather(segments: &[Segment], data: &mut Vec<u8>) {
    data.clear();
    for segment in segments {
        // SAFETY: the caller's promise; the host leaves a write's data alone until it completes.
        data.extend_from_slice(unsafe {
            std::slice::from_raw_parts(segment.start, segment.length)
        });
    }
}
