//! The order in which a queue takes its chunks. It is computed, so a list of any length takes no
//! memory.

use super::plan::{Order, QueuePlan};

/// The SplitMix64 generator's `index`-th number.
fn hash(seed: u64, index: u64) -> u64 {
    let value = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// A permutation of `0..length`: a Feistel network on the next power of four, applied until the
/// result is in range.
fn shuffled(seed: u64, mut index: u64, length: u64) -> u64 {
    let half = length.next_power_of_two().ilog2().div_ceil(2);
    let mask = (1 << half) - 1;
    loop {
        for round in 0..4 {
            let (high, low) = (index >> half, index & mask);
            index = low << half | (high ^ hash(seed ^ round, low)) & mask;
        }
        if index < length {
            return index;
        }
    }
}

/// One command's blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chunk {
    pub block: u64,
    pub blocks: u32,
}

/// A queue's chunks, without end.
pub struct Sequence<'a> {
    queue: &'a QueuePlan,
    order: Order,
    seed: u64,
    chunks: u64,
    /// After this many it starts again.
    pub period: u64,
    position: u64,
    /// How many it has given.
    pub issued: u64,
}

impl<'a> Sequence<'a> {
    /// With `written`, it keeps to the chunks that an earlier sequence gave in that many steps.
    pub fn new(queue: &'a QueuePlan, order: Order, seed: u64, written: Option<u64>) -> Self {
        let period = if order == Order::Uniform { u64::MAX } else { queue.commands };
        let (seed, period) = (hash(seed, queue.id.into()), period.min(written.unwrap_or(u64::MAX)));
        Self { queue, order, seed, chunks: queue.chunks(), period, position: 0, issued: 0 }
    }

    #[inline]
    pub fn next(&mut self) -> Chunk {
        let chunk = match self.order {
            Order::Sequential => self.position % self.chunks,
            Order::Shuffled => {
                shuffled(self.seed, self.position, self.queue.commands) % self.chunks
            }
            Order::Uniform => {
                ((u128::from(hash(self.seed, self.position)) * u128::from(self.chunks)) >> 64)
                    as u64
            }
        };
        self.position = if self.position + 1 == self.period { 0 } else { self.position + 1 };
        self.issued += 1;
        let block = self.queue.blocks.start + chunk * self.queue.chunk_blocks;
        Chunk { block, blocks: self.queue.chunk_blocks.min(self.queue.blocks.end - block) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(queue: &QueuePlan, order: Order, written: Option<u64>, count: u64) -> Vec<Chunk> {
        let mut sequence = Sequence::new(queue, order, 1, written);
        (0..count).map(|_| sequence.next()).collect()
    }

    fn queue(blocks: u64, commands: u64) -> QueuePlan {
        QueuePlan {
            id: 1,
            depth: 1,
            chunk_blocks: 8,
            on_gpu: false,
            blocks: 100..100 + blocks,
            commands,
        }
    }

    #[test]
    fn a_shuffle_has_the_same_commands() {
        for chunks in (1..70).chain([1000, 4097]) {
            let queue = queue(8 * chunks - 3, 2 * chunks);
            let [mut plain, mut mixed] = [Order::Sequential, Order::Shuffled]
                .map(|order| take(&queue, order, None, 2 * chunks));
            assert!(chunks < 10 || plain != mixed);
            plain.sort();
            mixed.sort();
            assert_eq!(plain, mixed);
            assert_eq!(plain.last(), Some(&Chunk { block: 100 + 8 * (chunks - 1), blocks: 5 }));
        }
    }

    #[test]
    fn uniform_chunks_cover_a_huge_range_evenly() {
        let mut eighths = [0; 8];
        for chunk in take(&queue(1 << 43, 256), Order::Uniform, None, 80_000) {
            eighths[((chunk.block - 100) >> 40) as usize] += 1;
        }
        assert!(eighths.iter().all(|count| (9500..10_500).contains(count)), "{eighths:?}");
    }

    #[test]
    fn reads_after_writes_keep_to_what_was_written() {
        for order in [Order::Sequential, Order::Shuffled, Order::Uniform] {
            let queue = queue(8000, 1000);
            assert_eq!(take(&queue, order, Some(7), 21), take(&queue, order, None, 7).repeat(3));
        }
    }
}
