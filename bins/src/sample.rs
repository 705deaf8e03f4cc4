//! Reading what a drive holds: what a write would destroy, and whether a range was ever written.

use std::{
    collections::BTreeSet,
    ops::{ControlFlow, Range},
    time::Duration,
};

use nvm_gpu::{
    Result,
    internals::{
        pattern,
        volume::{HostIo, Volume},
    },
};

use crate::{process, progress::Progress};

const PIECE_BYTES: u64 = 8 << 20;
const SAMPLE_BYTES: u64 = 64 << 10;
const SAMPLES: u64 = 256;
/// Partition tables, file systems, LVM, md and ZFS all sign a drive this near one of its ends.
const SIGNED_BYTES: u64 = 1 << 20;

/// What samples of a drive held.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The first block seen that is neither zeros nor the test pattern, after its drive's name.
    pub foreign_block: Option<(String, u64)>,
    /// The generations of the test pattern that were seen.
    pub generations: BTreeSet<u16>,
    /// The bytes of the range that may hold data, and were not read.
    pub unread_bytes: u64,
}

impl Sample {
    /// A generation that no sample has, so that a lost write cannot pass for a new one.
    pub fn new_generation(&self) -> u16 {
        let start = fastrand::u16(..);
        let mut candidates = (0..=u16::MAX).map(|step| start.wrapping_add(step));
        candidates.find(|new| *new != 0 && !self.generations.contains(new)).unwrap_or(1)
    }
}

/// Up to `count` runs of `blocks`, evenly from the start of `range` to its end.
fn spread(range: &Range<u64>, count: u64, blocks: u64) -> impl Iterator<Item = (u64, u64)> + use<> {
    let range = range.clone();
    let room = (range.end - range.start).saturating_sub(blocks);
    let gaps = room.div_ceil(blocks).min(count - 1);
    (0..=gaps).map(move |index| {
        let start =
            range.start + (u128::from(room) * u128::from(index) / u128::from(gaps.max(1))) as u64;
        (start, range.end.min(start + blocks))
    })
}

/// Calls `visit` with the number and bytes of each block in `runs`, until that breaks. It uses a queue
/// pair meanwhile.
fn read_runs(
    drive: &Volume,
    runs: impl Iterator<Item = (u64, u64)>,
    timeout: Duration,
    mut visit: impl FnMut(u64, &[u8]) -> ControlFlow<()>,
) -> Result<()> {
    let (shift, mut stream, mut data) =
        (drive.block_shift(), HostIo::new(drive, timeout)?, Vec::new());
    stream.poison = true;
    for (start, end) in runs {
        process::check_interrupt()?;
        data.resize(((end << shift).min(drive.bytes()) - (start << shift)) as usize, 0);
        stream.read(start << shift, &mut data)?;
        let mut blocks = (start..).zip(data.chunks(1 << shift));
        if blocks.try_for_each(|(block, bytes)| visit(block, bytes)).is_break() {
            break;
        }
    }
    Ok(())
}

/// Every block of `bytes` that is no hole, if the drive is a regular file.
fn allocated_runs(drive: &Volume, bytes: Range<u64>) -> Option<Vec<(u64, u64)>> {
    let file = drive.files().next().filter(|file| !file.is_device())?;
    let (block, piece) = (drive.block_bytes(), PIECE_BYTES / drive.block_bytes());
    let pieces = file.data_ranges(bytes).flat_map(|data| {
        let end = data.end.div_ceil(block);
        (data.start / block..end).step_by(piece as usize).map(move |at| (at, end.min(at + piece)))
    });
    Some(pieces.collect())
}

/// Reads both ends of the drive, and samples `range`, in blocks. With `in_full` it reads all of that which
/// a file has allocated, until it finds data. A stripe's members are read one by one, since the signatures
/// of what they were before are at their own ends.
pub fn sample(
    drive: &Volume,
    range: Range<u64>,
    in_full: bool,
    timeout: Duration,
) -> Result<Sample> {
    let (shift, striping) = (drive.block_shift(), drive.striping());
    let (range, mut found) = (range.start << shift..range.end << shift, Sample::default());
    for (number, member) in drive.members().iter().cloned().map(Volume::from).enumerate() {
        let own = striping.map_or(range.clone(), |striping| striping.share(number, &range));
        let (all, blocks) = (member.blocks(), own.start >> shift..own.end >> shift);
        let signed = all.min(SIGNED_BYTES >> shift);
        let samples = |range: &Range<u64>| spread(range, SAMPLES, SAMPLE_BYTES >> shift);
        let length = |runs: &[(u64, u64)]| runs.iter().map(|(start, end)| end - start).sum::<u64>();
        let inside = in_full.then(|| allocated_runs(&member, own)).flatten().unwrap_or_else(|| {
            let runs = Vec::from_iter(samples(&blocks).filter(|(start, end)| start < end));
            found.unread_bytes +=
                (blocks.end - blocks.start).saturating_sub(length(&runs)) << shift;
            runs
        });
        let ends = samples(&(0..signed)).chain(samples(&(all - signed..all)));
        let runs = Vec::from_iter(BTreeSet::from_iter(ends.chain(inside)));
        let what = format!("looking for data on {}", member.name());
        let (progress, mut done) = (Progress::new(&what, Some(length(&runs)), None), 0);
        read_runs(&member, runs.into_iter(), timeout, |block, bytes| {
            done += 1;
            progress.show(done, Duration::ZERO);
            // The pattern may also be from a time when the member was filled alone.
            let in_stripe = striping.map(|striping| striping.origin(number).offset(block << shift));
            let mut offsets = in_stripe.into_iter().chain([block << shift]);
            if let Some(generation) = offsets.find_map(|at| pattern::generation_of(bytes, at)) {
                found.generations.insert(generation);
            } else if bytes.iter().fold(0, |bits, byte| bits | byte) != 0 {
                found.foreign_block.get_or_insert_with(|| (member.name().into(), block));
            }
            let has_answer = in_full && found.foreign_block.is_some();
            if has_answer { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
    }
    Ok(found)
}

/// The share of `range`, in blocks, that seems never to have been written: a file's holes and
/// reserved space, or blocks of all zeros or all ones, which is what a drive returns without touching its media.
pub fn blank_share(drive: &Volume, range: Range<u64>, timeout: Duration) -> Result<f64> {
    let shift = drive.block_shift();
    if let Some(striping) = drive.striping() {
        let (bytes, mut blank) = (range.start << shift..range.end << shift, 0.0);
        for (number, member) in drive.members().iter().cloned().map(Volume::from).enumerate() {
            let Range { start, end } = striping.share(number, &bytes);
            if start < end {
                blank += (end - start) as f64
                    * blank_share(&member, start >> shift..end >> shift, timeout)?;
            }
        }
        return Ok(blank / (bytes.end - bytes.start) as f64);
    }
    if let Some(file) = drive.files().next().filter(|file| !file.is_device()) {
        return Ok(file.unwritten_share(range.start << shift..range.end << shift));
    }
    let (mut blank, mut all) = (0.0, 0.0);
    read_runs(drive, spread(&range, 32, 1), timeout, |_, bytes| {
        all += 1.0;
        blank += f64::from([0, 0xff].iter().any(|fill| bytes.iter().all(|byte| byte == fill)));
        ControlFlow::Continue(())
    })?;
    Ok(blank / all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_cover_a_small_range_and_reach_both_ends_of_a_large_one() {
        assert_eq!(spread(&(5..8), 256, 128).collect::<Vec<_>>(), [(5, 8)]);
        assert_eq!(
            spread(&(0..300), 256, 128).collect::<Vec<_>>(),
            [(0, 128), (86, 214), (172, 300)]
        );
        let large: Vec<_> = spread(&(0..1 << 60), 256, 128).collect();
        assert_eq!((large.len(), large[0].0, large[255].1), (256, 0, 1 << 60));
    }
}
