//! Percentiles from the histograms that the kernel fills.

use super::sys::{BENCH_BUCKET_BITS, BENCH_BUCKETS};
use crate::report::Latency;

/// The middle of a bucket, which is within 0.8% of every latency in it.
fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> BENCH_BUCKET_BITS).saturating_sub(1);
    let low = ((bucket - (shift << BENCH_BUCKET_BITS)) as u64) << shift;
    low + (1 << shift) / 2
}

/// `counts` is any number of histograms, one after another. `max` was measured exactly.
pub fn percentiles(counts: &[u64], max: u64) -> Option<Latency> {
    let buckets = BENCH_BUCKETS as usize;
    let merged = (0..buckets).map(|bucket| counts[bucket..].iter().step_by(buckets).sum::<u64>());
    let so_far: Vec<u64> = merged
        .scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        })
        .collect();
    let total = *so_far.last().filter(|&&total| total > 0)?;
    let per_mille = |share: u128| {
        let rank = (u128::from(total) * share).div_ceil(1000) as u64;
        middle(so_far.partition_point(|&sum| sum < rank)).min(max)
    };
    Some(Latency { p50: per_mille(500), p99: per_mille(990), p999: per_mille(999), max })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_exact_when_small_and_narrow_when_large() {
        assert_eq!([0, 63, 64, 127, 128, 191, 192].map(middle), [0, 63, 64, 127, 129, 255, 258]);
    }

    #[test]
    fn a_percentile_is_a_sample_of_that_rank() {
        let mut counts = vec![0; 2 * BENCH_BUCKETS as usize];
        assert_eq!(percentiles(&counts, 0), None);
        counts[10] = 1;
        assert_eq!(percentiles(&counts, 10), Some(Latency { p50: 10, p99: 10, p999: 10, max: 10 }));
        (counts[10], counts[BENCH_BUCKETS as usize + 20], counts[30], counts[40]) =
            (500, 490, 9, 1);
        assert_eq!(percentiles(&counts, 40), Some(Latency { p50: 10, p99: 20, p999: 30, max: 40 }));
    }
}
