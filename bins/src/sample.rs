//! Sampling a drive: what a write would destroy, and whether a range was ever written.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use nvm_gpu::{
    Result,
    internals::{
        pattern,
        volume::{HostIo, Volume},
    },
};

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
fn spread(range: &Range<u64>, count: u64, blocks: u64) -> impl Iterator<Item = (u64, u64)> {
    let room = (range.end - range.start).saturating_sub(blocks);
    let gaps = room.div_ceil(blocks).min(count - 1);
    (0..=gaps).map(move |index| {
        let start =
            range.start + (u128::from(room) * u128::from(index) / u128::from(gaps.max(1))) as u64;
        (start, range.end.min(start + blocks))
    })
}

/// Calls `visit` with the number and bytes of each block in `runs`. It uses a queue pair meanwhile.
fn read_runs(
    drive: &Volume,
    runs: impl Iterator<Item = (u64, u64)>,
    timeout: Duration,
    mut visit: impl FnMut(u64, &[u8]),
) -> Result<()> {
    let (shift, mut stream, mut data) =
        (drive.block_shift(), HostIo::new(drive, timeout)?, Vec::new());
    stream.poison = true;
    for (start, end) in runs.collect::<BTreeSet<_>>() {
        data.resize(((end << shift).min(drive.bytes()) - (start << shift)) as usize, 0);
        stream.read(start << shift, &mut data)?;
        (start..).zip(data.chunks(1 << shift)).for_each(|(block, bytes)| visit(block, bytes));
    }
    Ok(())
}

/// Samples `range`, in blocks, and reads both ends of the drive. A stripe's members are sampled one by
/// one, since the signatures of what they were before are at their own ends.
pub fn sample(drive: &Volume, range: Range<u64>, timeout: Duration) -> Result<Sample> {
    let (shift, striping) = (drive.block_shift(), drive.striping());
    let (range, mut found) = (range.start << shift..range.end << shift, Sample::default());
    for (number, member) in drive.members().iter().cloned().map(Volume::from).enumerate() {
        let own = striping.map_or(range.clone(), |striping| striping.share(number, &range));
        let all = member.blocks();
        let signed = all.min(SIGNED_BYTES >> shift);
        let ranges = [0..signed, all - signed..all, own.start >> shift..own.end >> shift];
        let ranges = ranges.iter().filter(|range| !range.is_empty());
        let runs = ranges.flat_map(|range| spread(range, SAMPLES, SAMPLE_BYTES >> shift));
        read_runs(&member, runs, timeout, |block, bytes| {
            // The pattern may also be from a time when the member was filled alone.
            let in_stripe = striping.map(|striping| striping.origin(number).offset(block << shift));
            let mut offsets = in_stripe.into_iter().chain([block << shift]);
            if let Some(generation) = offsets.find_map(|at| pattern::generation_of(bytes, at)) {
                found.generations.insert(generation);
            } else if bytes.iter().any(|&byte| byte != 0) {
                found.foreign_block.get_or_insert_with(|| (member.name().into(), block));
            }
        })?;
    }
    Ok(found)
}

/// The share of `range`, in blocks, that seems never to have been written: a file's holes, or blocks
/// of all zeros or all ones, which is what a drive returns without touching its media.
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
    if let Some(file) =
        drive.files().next().map(|file| file.backing()).filter(|file| !file.is_device())
    {
        return Ok(file.hole_share(range.start << shift..range.end << shift));
    }
    let (mut blank, mut all) = (0.0, 0.0);
    read_runs(drive, spread(&range, 32, 1), timeout, |_, bytes| {
        all += 1.0;
        blank += f64::from([0, 0xff].iter().any(|fill| bytes.iter().all(|byte| byte == fill)));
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
