//! What a tool is waiting for. A thread shows it on a terminal, so a blocked call is seen too.

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::{Condvar, Mutex};

use crate::{process, stderr};

const QUIET_FOR: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

struct Activity {
    what: String,
    started: Instant,
    length: Option<u64>,
    position: AtomicU64,
}

struct Activities {
    /// Each is a part of the one before.
    nested: Vec<Arc<Activity>>,
    /// The place of the one that has the bar.
    shown: Option<usize>,
}

static ACTIVITIES: Mutex<Activities> = Mutex::new(Activities { nested: Vec::new(), shown: None });
static STARTED: Condvar = Condvar::new();

impl Activity {
    fn draw(&self) {
        let position = self.position.load(Relaxed);
        let make = || {
            let (bar, template) = match self.length {
                Some(length) => {
                    (ProgressBar::new(length), "{prefix} {wide_bar} {percent:>3}%, {eta} left")
                }
                None => (ProgressBar::no_length(), "{prefix} {spinner} {elapsed}"),
            };
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = bar.with_style(style).with_prefix(stderr::printable(&self.what));
            bar.with_elapsed(self.started.elapsed())
        };
        stderr::draw_bar(make, |bar| {
            bar.set_position(position);
            bar.tick();
        });
    }
}

impl Activities {
    fn give_bar_to(&mut self, place: Option<usize>) {
        if std::mem::replace(&mut self.shown, place) != place {
            stderr::without_bar(|| ());
        }
    }
}

/// Draws the innermost activity that has lasted, and says once if one holds up a signal.
fn watch() {
    let (is_terminal, mut signalled, mut has_told) = (io::stderr().is_terminal(), None, false);
    loop {
        thread::sleep(TICK);
        let mut all = ACTIVITIES.lock();
        STARTED.wait_while(&mut all, |all| all.nested.is_empty());
        let lasting = all.nested.iter().rposition(|it| it.started.elapsed() >= QUIET_FOR);
        let Some(place) = lasting else { continue };
        if let Some(signal) = process::pending_signal().filter(|_| !has_told)
            && signalled.get_or_insert_with(Instant::now).elapsed() >= QUIET_FOR
        {
            let what = &all.nested[place].what;
            stderr::warn(format_args!(
                "{signal} has come, but \"{what}\" must end first; a further Ctrl-C or SIGTERM does not wait"
            ));
            has_told = true;
        }
        if is_terminal {
            all.give_bar_to(lasting);
            all.nested[place].draw();
        }
    }
}

/// Work in progress, until this is dropped. It leaves nothing on the screen, so a run that fails has
/// shown no rate.
pub struct Progress {
    activity: Arc<Activity>,
    timed: bool,
}

impl Progress {
    /// For work that ends after `total` of something, or after `duration`, or nobody knows when.
    pub fn new(what: &str, total: Option<u64>, duration: Option<Duration>) -> Self {
        static WATCHER: Once = Once::new();
        // Without the thread, the work is only not shown.
        WATCHER.call_once(|| drop(thread::Builder::new().name("nvm-progress".into()).spawn(watch)));
        let length = duration.map(|time| time.as_millis() as u64).or(total);
        let (what, started, position) = (what.to_owned(), Instant::now(), AtomicU64::new(0));
        let activity = Arc::new(Activity { what, started, length, position });
        ACTIVITIES.lock().nested.push(activity.clone());
        STARTED.notify_one();
        Self { activity, timed: duration.is_some() }
    }

    pub fn show(&self, done: u64, elapsed: Duration) {
        let position = if self.timed { elapsed.as_millis() as u64 } else { done };
        self.activity.position.store(position, Relaxed);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let mut all = ACTIVITIES.lock();
        let place = all.nested.iter().position(|it| Arc::ptr_eq(it, &self.activity));
        if all.shown >= place {
            all.give_bar_to(None);
        }
        all.nested.retain(|it| !Arc::ptr_eq(it, &self.activity));
    }
}

/// Runs `work`, of which nobody knows how long it takes.
pub fn waiting<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let _progress = Progress::new(what, None, None);
    work()
}
