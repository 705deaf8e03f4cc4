//! Streams: each launch is a thread that first waits for the earlier work on its stream.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    thread,
    time::Duration,
};

use nvm_gpu::{
    Error, Result, error,
    internals::cuda::{Launch, Stream},
};
use parking_lot::Mutex;

/// Is set when a kernel has ended.
type Done = OnceLock<Result<Duration>>;

/// For each stream, the kernels that later work must wait for. One whose launch has been dropped
/// has ended, and its failure has had its chance to be seen.
#[derive(Clone, Default)]
pub struct Streams(Arc<Mutex<HashMap<Stream, Vec<Weak<Done>>>>>);

impl Streams {
    /// All that is on `stream` so far.
    pub fn mark(&self, stream: Stream) -> Work {
        let kernels =
            self.0.lock().get(&stream).into_iter().flatten().filter_map(Weak::upgrade).collect();
        Work { streams: self.clone(), kernels, timed: false }
    }

    /// All that is on any stream so far.
    pub fn mark_all(&self) -> Work {
        let kernels = self.0.lock().values().flatten().filter_map(Weak::upgrade).collect();
        Work { streams: self.clone(), kernels, timed: false }
    }

    /// Runs `kernel` after the earlier work on `stream`, unless that fails.
    pub fn launch(
        &self,
        stream: Stream,
        timed: bool,
        kernel: impl FnOnce() -> Result<Duration> + Send + 'static,
    ) -> Result<Work> {
        let (mut streams, done) = (self.0.lock(), Arc::new(Done::new()));
        let queue = streams.entry(stream).or_default();
        let (earlier, own): (Vec<_>, _) =
            (queue.iter().filter_map(Weak::upgrade).collect(), done.clone());
        let run = move || {
            let waited = earlier.into_iter().try_for_each(|done| done.wait().clone().map(drop));
            own.set(waited.and_then(|()| kernel()))
        };
        spawn(|builder| builder.spawn(run))?;
        *queue = vec![Arc::downgrade(&done)];
        Ok(Work { streams: self.clone(), kernels: vec![done], timed })
    }
}

/// Starts one of the simulator's threads, with a builder that `start` may use in a scope.
pub fn spawn<T>(start: impl FnOnce(thread::Builder) -> std::io::Result<T>) -> Result<T> {
    start(thread::Builder::new().name("nvm-simulator".into()))
        .map_err(|cause| Error::os("cannot start a thread of the CPU simulator", cause))
}

/// A thread's result, or an error if it panicked.
pub fn join<T>(thread: thread::ScopedJoinHandle<'_, Result<T>>) -> Result<T> {
    thread.join().unwrap_or_else(|_| Err(error!(Gpu, "a thread panicked")))
}

pub struct Work {
    streams: Streams,
    kernels: Vec<Arc<Done>>,
    timed: bool,
}

impl Launch for Work {
    fn poll(&mut self) -> Result<Option<Duration>> {
        let results: Option<Vec<_>> = self.kernels.iter().map(|done| done.get().cloned()).collect();
        let elapsed =
            results.map(|results| results.into_iter().sum::<Result<Duration>>()).transpose()?;
        Ok(elapsed.map(|elapsed| if self.timed { elapsed } else { Duration::ZERO }))
    }

    unsafe fn precede(&mut self, stream: Stream) -> Result<()> {
        self.streams
            .0
            .lock()
            .entry(stream)
            .or_default()
            .extend(self.kernels.iter().map(Arc::downgrade));
        Ok(())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.kernels.iter().for_each(|done| _ = done.wait());
    }
}
