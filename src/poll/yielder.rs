//! How a polling thread passes a moment without work, when it must not fall asleep for long.
//!
//! On an idle CPU a yield returns at once. Beside a busy thread it gives away a whole time slice, while a thread
//! that wakes from a sleep soon gets the CPU back. So after a slow yield, short sleeps take its place for a while.

use std::{
    thread,
    time::{Duration, Instant},
};

/// A yield that takes this long has run another thread's time slice.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// How long the CPU then counts as shared.
const SHARED_TIME: Duration = Duration::from_millis(250);
const SHORT_SLEEP: Duration = Duration::from_micros(30);

/// What one thread knows of its CPU.
#[derive(Default)]
pub struct Yielder {
    last_slow_yield: Option<Instant>,
}

impl Yielder {
    /// The sleep that should take the place of a yield at `now`, if any.
    pub fn sleep_instead(&self, now: Instant) -> Option<Duration> {
        self.last_slow_yield.is_some_and(|then| now - then < SHARED_TIME).then_some(SHORT_SLEEP)
    }

    /// Yields, at about the time `now`.
    pub fn yield_now(&mut self, now: Instant) {
        thread::yield_now();
        self.record(now, Instant::now());
    }

    fn record(&mut self, start: Instant, end: Instant) {
        if end - start >= SLOW_YIELD {
            self.last_slow_yield = Some(end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_slow_yield_has_a_thread_sleep() {
        let (mut yielder, start) = (Yielder::default(), Instant::now());
        let after = |micros| start + Duration::from_micros(micros);
        yielder.record(start, after(100));
        assert_eq!(yielder.sleep_instead(after(200)), None);
        yielder.record(after(200), after(3200));
        assert_eq!(yielder.sleep_instead(after(3300)), Some(SHORT_SLEEP));
        assert_eq!(yielder.sleep_instead(after(3200) + SHARED_TIME), None);
    }
}
