//! A progress bar on stderr, for a terminal and a run that takes a while.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const QUIET_FOR: Duration = Duration::from_millis(500);

/// It leaves nothing on the screen, so a run that fails has shown no rate.
pub struct Progress {
    bar: ProgressBar,
    what: &'static str,
    timed: bool,
}

impl Progress {
    /// For work that ends after `requests`, or after `duration`, or at a point that is not known.
    pub fn new(what: &'static str, requests: Option<u64>, duration: Option<Duration>) -> Self {
        let (bar, template) = match duration.map(|time| time.as_millis() as u64).or(requests) {
            Some(length) => {
                (ProgressBar::new(length), "{msg} {wide_bar} {percent:>3}%, {eta} left")
            }
            None => (ProgressBar::no_length(), "{msg} {spinner} {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self {
            bar: bar.with_style(style).with_finish(ProgressFinish::AndClear),
            what,
            timed: duration.is_some(),
        }
    }

    pub fn show(&self, requests: u64, elapsed: Duration) {
        if self.bar.elapsed() >= QUIET_FOR {
            self.bar.set_position(if self.timed { elapsed.as_millis() as u64 } else { requests });
            self.bar.set_message(format!("{}: {requests} requests", self.what));
        }
    }

    /// What to tell a launch's completed commands to, after `requests` and `elapsed` of earlier
    /// launches. Nothing if nobody is looking.
    pub fn follow(
        &self,
        requests: u64,
        elapsed: Duration,
        per_request: u64,
    ) -> Option<impl FnMut(u64)> {
        self.show(requests, elapsed);
        let start = Instant::now();
        let show =
            move |commands| self.show(requests + commands / per_request, elapsed + start.elapsed());
        (!self.bar.is_hidden()).then_some(show)
    }
}
