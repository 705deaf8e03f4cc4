//! A progress bar on stderr, for a terminal and work that takes a while.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const QUIET_FOR: Duration = Duration::from_millis(500);

/// It leaves nothing on the screen, so a run that fails has shown no rate.
pub struct Progress {
    bar: ProgressBar,
    timed: bool,
}

impl Progress {
    /// For work that ends after `total` of something, or after `duration`, or nobody knows when.
    pub fn new(what: &str, total: Option<u64>, duration: Option<Duration>) -> Self {
        let (bar, template) = match duration.map(|time| time.as_millis() as u64).or(total) {
            Some(length) => {
                (ProgressBar::new(length), "{prefix} {wide_bar} {percent:>3}%, {eta} left")
            }
            None => (ProgressBar::no_length(), "{prefix} {spinner} {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar.with_style(style).with_prefix(what.to_owned());
        Self { bar: bar.with_finish(ProgressFinish::AndClear), timed: duration.is_some() }
    }

    /// Returns whether anything is on the screen.
    pub fn show(&self, done: u64, elapsed: Duration) -> bool {
        let shown = self.bar.elapsed() >= QUIET_FOR && !self.bar.is_hidden();
        if shown {
            self.bar.set_position(if self.timed { elapsed.as_millis() as u64 } else { done });
            self.bar.tick();
        }
        shown
    }
}
