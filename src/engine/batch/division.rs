//! Whether CPU threads help a GPU with a large batch of pinned rows.
//!
//! A GPU translates only so many scattered host addresses a second, and how many depends on the machine, the
//! table and the batch. So now and then a batch is timed each way. Threads cost CPU time, and are used only
//! where they have clearly helped. The GPU's own reads can also slow the lists, whose ring needs translations
//! too, so one way leaves the pins unused.

use std::{collections::HashMap, time::Duration};

/// A smaller batch is over before threads have woken.
const LEAST_ROWS: u64 = 16384;
/// With rows of this size, the slowest translation that we have seen still fills the link.
const LEAST_LINK_BOUND_ROW: u64 = 2048;
/// How many times as fast a batch must be with threads.
const LEAST_GAIN: f64 = 1.15;
/// The first batches take each way twice, since a way's first batch also makes its page tables.
const FIRST_TRIALS: u64 = 2 * WAYS.len() as u64;
/// Later trials come ever less often, from this batch on and down to one round of them in this many.
const FIRST_RETRIAL: u64 = 16;
const LONGEST_INTERVAL: u64 = 256;
/// All is forgotten beyond this many kinds of batch.
const MOST_KINDS: usize = 1024;

/// Who reads a batch's pinned rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The GPU alone.
    InPlace,
    Divided,
    /// The threads alone.
    Listed,
}

const WAYS: [Way; 3] = [Way::InPlace, Way::Divided, Way::Listed];

/// Batches that are alike: of one table, and within a factor of two in size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    table: u64,
    size_class: u32,
}

/// A batch that is to be timed.
pub struct Trial {
    kind: Kind,
    way: Way,
    rows: u64,
}

#[derive(Default)]
struct History {
    batches: u64,
    /// For each way, the seconds that a row took in its two latest trials.
    times: [[Option<f64>; 2]; WAYS.len()],
}

impl History {
    fn best_way(&self) -> Way {
        let cost = |way: Way| {
            let times = self.times[way as usize].into_iter().flatten();
            let time = times.fold(f64::INFINITY, f64::min);
            if way == Way::InPlace { time } else { time * LEAST_GAIN }
        };
        let best = WAYS.into_iter().min_by(|&one, &other| cost(one).total_cmp(&cost(other)));
        best.expect("there are ways")
    }

    /// The way that the next batch must take in order to be timed, if it is to be.
    fn due_trial(&self) -> Option<Way> {
        if self.batches < FIRST_TRIALS {
            return Some(WAYS[self.batches as usize % WAYS.len()]);
        }
        let starts_round = |batch: u64| {
            batch >= FIRST_RETRIAL
                && (batch.is_power_of_two() || batch.is_multiple_of(LONGEST_INTERVAL))
        };
        WAYS.into_iter().find(|&way| starts_round(self.batches - way as u64))
    }
}

#[derive(Default)]
pub struct Division(HashMap<Kind, History>);

impl Division {
    /// The way for a batch of `rows` of `row_bytes` from a table, and its trial if it `may_be_timed` and one is due.
    pub fn choose(
        &mut self,
        table: u64,
        rows: u64,
        row_bytes: u64,
        may_be_timed: bool,
    ) -> (Way, Option<Trial>) {
        if rows < LEAST_ROWS || !(1..LEAST_LINK_BOUND_ROW).contains(&row_bytes) {
            return (Way::InPlace, None);
        }
        if self.0.len() == MOST_KINDS {
            self.0.clear();
        }
        let kind = Kind { table, size_class: rows.ilog2() };
        let history = self.0.entry(kind).or_default();
        if !may_be_timed {
            return (history.best_way(), None);
        }
        let trial = history.due_trial();
        history.batches += 1;
        (trial.unwrap_or(history.best_way()), trial.map(|way| Trial { kind, way, rows }))
    }

    /// Records how long the kernels of `trial` took.
    pub fn record(&mut self, Trial { kind, way, rows }: Trial, time: Duration) {
        if let Some(history) = self.0.get_mut(&kind) {
            let times = &mut history.times[way as usize];
            *times = [Some(time.as_secs_f64() / rows as f64), times[0]];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `batches` take each way, where the ways take these microseconds.
    fn count(division: &mut Division, batches: u32, row_bytes: u64, times: [u64; 3]) -> [u32; 3] {
        let mut counts = [0; 3];
        for _ in 0..batches {
            let (way, trial) = division.choose(1, 65536, row_bytes, true);
            if let Some(trial) = trial {
                division.record(trial, Duration::from_micros(times[way as usize]));
            }
            counts[way as usize] += 1;
        }
        counts
    }

    #[test]
    fn threads_are_taken_only_while_they_clearly_help() {
        let division = &mut Division::default();
        assert_eq!(count(division, 1024, 160, [2000, 400, 500]), [9, 1006, 9]);
        assert_eq!(count(division, 256, 160, [2000, 400, 300]), [1, 1, 254]);
        // The next trial finds that the gain has gone.
        assert_eq!(count(division, 256, 160, [320, 400, 300]), [254, 1, 1]);
        assert_eq!(count(&mut Division::default(), 100, 4096, [2000, 400, 400]), [100, 0, 0]);
    }
}
