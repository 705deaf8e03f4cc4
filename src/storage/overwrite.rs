//! A look at what a write would destroy.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use super::Drive;
use crate::{
    Result,
    dma::{Contiguity, Length},
    driver::QueuePair,
    pattern,
    spec::PAGE,
};

const SAMPLE_BYTES: u64 = 64 << 10;
const SAMPLES: u64 = 256;
/// Partition tables, file systems, LVM, md and ZFS all sign a drive this near one of its ends.
const SIGNED_BYTES: u64 = 1 << 20;

/// What samples of a drive held.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The first block seen that is neither zeros nor the test pattern.
    pub foreign_block: Option<u64>,
    /// The generations of the test pattern that were seen.
    pub generations: BTreeSet<u16>,
}

impl Survey {
    /// A generation that no sample has, so that a lost write cannot pass for a new one.
    pub fn new_generation(&self) -> u16 {
        let start = fastrand::u16(..);
        let mut candidates = (0..=u16::MAX).map(|step| start.wrapping_add(step));
        candidates.find(|new| *new != 0 && !self.generations.contains(new)).unwrap_or(1)
    }
}

/// Samples `range`, in blocks, and reads both ends of the drive. It uses a queue pair meanwhile.
pub fn survey(drive: &Drive, range: Range<u64>, timeout: Duration) -> Result<Survey> {
    let namespace = drive.namespace();
    let (shift, all) = (namespace.block_shift(), namespace.blocks());
    let (step, signed) = (SAMPLE_BYTES >> shift, all.min(SIGNED_BYTES >> shift));
    let length = range.end - range.start;
    let spread = (0..SAMPLES).map(|index| {
        range.start
            + (u128::from(length.saturating_sub(step)) * u128::from(index)
                / u128::from(SAMPLES - 1)) as u64
    });
    let spread = spread.map(|start| (start, range.end.min(start + step)));
    let ends = [0..signed, all - signed..all].into_iter().flat_map(|end| {
        end.clone().step_by(step as usize).map(move |start| (start, end.end.min(start + step)))
    });

    let region = drive.transport().allocate(Length(SAMPLE_BYTES).padded(PAGE)?, Contiguity::Any)?;
    let mut queue = QueuePair::new(namespace, 8, timeout)?;
    let (mut survey, mut data) = (Survey::default(), Vec::new());
    for (start, end) in ends.chain(spread).collect::<BTreeSet<_>>() {
        queue.read(start, end - start, &region.mapping, 0)?;
        data.resize(((end << shift).min(drive.bytes()) - (start << shift)) as usize, 0);
        region.memory.read(0, &mut data);
        for (block, bytes) in (start..).zip(data.chunks(1 << shift)) {
            if let Some(generation) = pattern::generation_of(bytes, block << shift) {
                survey.generations.insert(generation);
            } else if bytes.iter().any(|&byte| byte != 0) {
                survey.foreign_block.get_or_insert(block);
            }
        }
    }
    Ok(survey)
}
