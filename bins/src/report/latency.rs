//! Latencies in an HdrHistogram, whose size does not depend on their number.

use hdrhistogram::Histogram;
use serde::Serialize;

/// Over an hour. A longer latency is counted as this, and still shows as the maximum.
const LONGEST_NS: u64 = 1 << 42;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Latency {
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub p9999: u64,
    pub max: u64,
}

/// Nanoseconds, to three digits; the least and the most exactly.
pub struct Latencies {
    pub histogram: Histogram<u64>,
    pub min: u64,
    pub max: u64,
}

impl Default for Latencies {
    fn default() -> Self {
        Self::up_to(LONGEST_NS)
    }
}

impl Latencies {
    /// For times in another unit.
    pub fn up_to(longest: u64) -> Self {
        let histogram = Histogram::new_with_bounds(1, longest, 3).expect("the bounds are valid");
        Self { histogram, min: u64::MAX, max: 0 }
    }

    #[inline]
    pub fn record(&mut self, nanoseconds: u64, count: u64) {
        self.histogram.saturating_record_n(nanoseconds, count);
        (self.min, self.max) = (self.min.min(nanoseconds), self.max.max(nanoseconds));
    }

    pub fn merge(&mut self, other: &Self) {
        self.histogram.add(&other.histogram).expect("both have the same bounds");
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
    }

    /// Each latency that occurred, ascending, with how often.
    pub fn counts(&self) -> impl Iterator<Item = (u64, u64)> {
        self.histogram.iter_recorded().map(|bucket| {
            let middle = self.histogram.median_equivalent(bucket.value_iterated_to());
            (middle.clamp(self.min, self.max), bucket.count_at_value())
        })
    }

    /// The least latency that at least `millionths` of all do not exceed.
    pub fn at(&self, millionths: u64) -> u64 {
        Self::nearest_rank(self.counts(), self.histogram.len(), millionths).unwrap_or(0)
    }

    pub fn percentiles(&self) -> Option<Latency> {
        let [p50, p99, p999, p9999] =
            [500_000, 990_000, 999_000, 999_900].map(|share| self.at(share));
        (!self.histogram.is_empty()).then_some(Latency { p50, p99, p999, p9999, max: self.max })
    }

    /// The value of that rank among `total` samples, which `counts` gives in ascending order.
    pub fn nearest_rank<T>(
        counts: impl Iterator<Item = (T, u64)>,
        total: u64,
        millionths: u64,
    ) -> Option<T> {
        let rank = (u128::from(total) * u128::from(millionths)).div_ceil(1_000_000) as u64;
        let mut seen = 0;
        let mut reached = counts.filter(|(_, count)| {
            seen += count;
            seen >= rank
        });
        reached.next().map(|(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_sample_of_that_rank_for_any_count() {
        assert_eq!(Latencies::default().percentiles(), None);
        for count in (1..=120).chain([1000, 1001, 2000]) {
            let mut latencies = Latencies::default();
            (1..=count).for_each(|value| latencies.record(value, 1));
            let rank = |share: u64| (count * share).div_ceil(10_000);
            let (p50, p99, p999, p9999) = (rank(5000), rank(9900), rank(9990), rank(9999));
            assert_eq!(
                latencies.percentiles(),
                Some(Latency { p50, p99, p999, p9999, max: count })
            );
        }
    }

    #[test]
    fn one_sample_is_reported_exactly() {
        let mut latencies = Latencies::default();
        latencies.record(123_456_789, 1);
        assert_eq!(latencies.at(500_000), 123_456_789);
    }
}
