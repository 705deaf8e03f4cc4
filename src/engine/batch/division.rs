//! Whether CPU threads help a GPU with a large batch of pinned rows.
//!
//! A GPU translates only so many scattered host addresses a second, and how many depends on the machine, the
//! table and the batch. So now and then a batch is timed each way. Threads cost CPU time, and are used only
//! where they have clearly helped.

use std::{collections::HashMap, time::Duration};

/// A smaller batch is over before threads have woken.
const LEAST_ROWS: u64 = 16384;
/// With rows of this size, the slowest translation that we have seen still fills the link.
const LEAST_LINK_BOUND_ROW: u64 = 2048;
/// How many times as fast a divided batch must be.
const LEAST_GAIN: f64 = 1.15;
/// The first batches take each way twice, since a way's first batch also makes its page tables.
const FIRST_TRIALS: [Way; 4] = [Way::Alone, Way::Divided, Way::Divided, Way::Alone];
/// Later trials come ever less often, from this batch on and down to one pair in this many.
const FIRST_RETRIAL: u64 = 16;
const LONGEST_INTERVAL: u64 = 256;
/// All is forgotten beyond this many kinds of batch.
const MOST_KINDS: usize = 1024;

/// Who reads a batch's pinned rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Alone,
    Divided,
}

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
    times: [[Option<f64>; 2]; 2],
}

impl History {
    fn best_way(&self) -> Way {
        let best = |way: Way| self.times[way as usize].into_iter().flatten().reduce(f64::min);
        match (best(Way::Alone), best(Way::Divided)) {
            (Some(alone), Some(divided)) if divided * LEAST_GAIN < alone => Way::Divided,
            _ => Way::Alone,
        }
    }

    /// The way that the next batch must take in order to be timed, if it is to be.
    fn due_trial(&self) -> Option<Way> {
        let starts_pair = |batch: u64| {
            batch >= FIRST_RETRIAL
                && (batch.is_power_of_two() || batch.is_multiple_of(LONGEST_INTERVAL))
        };
        match self.batches {
            batch if batch < FIRST_TRIALS.len() as u64 => Some(FIRST_TRIALS[batch as usize]),
            batch if starts_pair(batch) => Some(Way::Alone),
            batch if starts_pair(batch - 1) => Some(Way::Divided),
            _ => None,
        }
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
            return (Way::Alone, None);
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

    /// How many of `batches` are divided, where each way takes these microseconds.
    fn divided(division: &mut Division, batches: u32, row_bytes: u64, times: [u64; 2]) -> usize {
        let is_divided = |_: &u32| {
            let (way, trial) = division.choose(1, 65536, row_bytes, true);
            if let Some(trial) = trial {
                division.record(trial, Duration::from_micros(times[way as usize]));
            }
            way == Way::Divided
        };
        (0..batches).filter(is_divided).count()
    }

    #[test]
    fn threads_are_taken_only_while_they_clearly_help() {
        let division = &mut Division::default();
        assert_eq!(divided(division, 1024, 160, [2000, 400]), 1024 - 9);
        // The next trial finds that the gain has gone.
        assert_eq!(divided(division, 258, 160, [420, 400]), 2);
        assert_eq!(divided(division, 1024, 160, [420, 400]), 4);
        assert_eq!(divided(&mut Division::default(), 100, 4096, [2000, 400]), 0);
    }
}
