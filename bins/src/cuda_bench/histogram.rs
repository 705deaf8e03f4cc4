//! The histograms that the kernel fills.

use super::sys::{BENCH_BUCKET_BITS, BENCH_BUCKETS};
use crate::report::Latencies;

/// The middle of a bucket, which is within 0.8% of every latency in it.
fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> BENCH_BUCKET_BITS).saturating_sub(1);
    let low = ((bucket - (shift << BENCH_BUCKET_BITS)) as u64) << shift;
    low + (1 << shift) / 2
}

/// `counts` is any number of histograms, one after another. `max` was measured exactly.
pub fn merge(counts: &[u64], max: u64) -> Latencies {
    let mut latencies = Latencies::default();
    for (index, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        latencies.record(middle(index % BENCH_BUCKETS as usize).min(max), count);
    }
    Latencies { max, ..latencies }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Latency;

    #[test]
    fn buckets_are_exact_when_small_and_narrow_when_large() {
        assert_eq!([0, 63, 64, 127, 128, 191, 192].map(middle), [0, 63, 64, 127, 129, 255, 258]);
    }

    #[test]
    fn the_copies_add_up() {
        let mut counts = vec![0; 2 * BENCH_BUCKETS as usize];
        (counts[10], counts[BENCH_BUCKETS as usize + 20], counts[30], counts[40]) =
            (500, 490, 9, 1);
        let expected = Latency { p50: 10, p99: 20, p999: 30, p9999: 40, max: 40 };
        assert_eq!(merge(&counts, 40).percentiles(), Some(expected));
    }
}
