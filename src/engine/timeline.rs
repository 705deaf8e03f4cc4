//! Work in flight in one CUDA context: on streams, and in graphs that may be replayed at any time.
//!
//! The timeline keeps what each piece of work holds, such as memory and guards, until that work has ended.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use crate::{
    Result,
    cuda::{Device, Launch, Stream},
};

/// One call's kernels.
struct Entry<W> {
    /// Counts the timeline's entries from 1.
    serial: u64,
    /// The kernels, which cannot tell when they have ended.
    kernels: Vec<Box<dyn Launch>>,
    /// The end of the kernels on each of their streams.
    ends: Vec<Box<dyn Launch>>,
    held: W,
}

/// Entries that run one after another.
struct Chain<W> {
    entries: VecDeque<Entry<W>>,
    /// The stream of the last entry.
    stream: Stream,
}

/// A graph that is being captured.
pub struct Capture {
    id: u64,
    stream: Stream,
    is_destroyed: Arc<AtomicBool>,
}

struct Graph<G> {
    capture: Capture,
    /// The end of our work in the latest replay. There is none if the capture ended before our call did.
    end: Option<Box<dyn Launch>>,
    held: G,
}

/// What a graph owns. It is dropped once the graph has been destroyed and its replays have ended.
struct GraphToken<F: Fn()> {
    is_destroyed: Arc<AtomicBool>,
    on_destroy: F,
}

impl<F: Fn()> Drop for GraphToken<F> {
    fn drop(&mut self) {
        self.is_destroyed.store(true, SeqCst);
        (self.on_destroy)();
    }
}

/// `W` is what a call on a stream holds, and `G` what a call in a graph holds.
pub struct Timeline<W, G> {
    chains: Vec<Chain<W>>,
    graphs: Vec<Graph<G>>,
    last_serial: u64,
    device: Arc<dyn Device>,
}

/// Work on streams.
impl<W, G> Timeline<W, G> {
    pub fn new(device: &Arc<dyn Device>) -> Self {
        Self { chains: Vec::new(), graphs: Vec::new(), last_serial: 0, device: device.clone() }
    }

    /// The serial number of the latest call on a stream.
    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// The calls on streams that have not been retired, each with its serial number.
    pub fn running(&self) -> impl Iterator<Item = (u64, &W)> {
        self.chains.iter().flat_map(|chain| &chain.entries).map(|entry| (entry.serial, &entry.held))
    }

    /// Whether a call is running, or a graph may start one.
    pub fn is_in_use(&self) -> bool {
        self.running().next().is_some() || self.has_graphs()
    }

    /// The number of a chain for work on `stream`: the one that is busy with that stream, or else an idle
    /// one, or else a new one while there are fewer than `most`, or else the least busy.
    pub fn chain_for(&mut self, stream: Stream, most: usize) -> usize {
        let cost = |chain: &Chain<W>| match chain.entries.len() {
            1.. if chain.stream == stream => 0,
            entries => 1 + entries,
        };
        match self.chains.iter().map(cost).zip(0..).min() {
            Some((cost, chain)) if cost <= 1 || self.chains.len() == most => chain,
            _ => {
                self.chains.push(Chain { entries: VecDeque::new(), stream });
                self.chains.len() - 1
            }
        }
    }

    /// Makes later work on `stream` wait for all of `chain`.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    pub unsafe fn order_after(&mut self, chain: usize, stream: Stream) -> Result<()> {
        // Each entry comes after those before it, so the last one speaks for all.
        let Some(last) = self.chains[chain].entries.back_mut() else { return Ok(()) };
        // SAFETY: the caller's promise.
        last.ends.iter_mut().try_for_each(|end| unsafe { end.precede(stream) })
    }

    /// Adds to `chain` a call that has put `kernels`, or any others, on `streams`. It keeps `held` even if it
    /// fails.
    ///
    /// # Safety
    /// The streams must be live, and have been ordered after `chain` before the kernels.
    pub unsafe fn push(
        &mut self,
        chain: usize,
        streams: &[Stream],
        kernels: Vec<Box<dyn Launch>>,
        held: W,
    ) -> Result<()> {
        let (chain, mut ends, mut marked) = (&mut self.chains[chain], Vec::new(), Ok(()));
        for &stream in streams {
            // SAFETY: the caller's promise. A mark that fails has waited for the stream.
            marked = marked.and(unsafe { self.device.mark(stream) }.map(|end| ends.push(end)));
            chain.stream = stream;
        }
        self.last_serial += 1;
        chain.entries.push_back(Entry { serial: self.last_serial, kernels, ends, held });
        marked
    }

    /// Gives `ended` what each call that has ended held, and whether the GPU ran it.
    pub fn retire(&mut self, mut ended: impl FnMut(W, Result<()>)) {
        for chain in &mut self.chains {
            while let Some(entry) = chain.entries.front_mut() {
                let polls: Result<Option<Vec<_>>> =
                    entry.ends.iter_mut().map(|end| end.poll()).collect();
                if matches!(polls, Ok(None)) {
                    break;
                }
                let entry = chain.entries.pop_front().expect("it was just polled");
                ended(entry.held, polls.map(drop));
            }
        }
    }

    /// Takes all calls on streams. The caller must wait for the launches before it drops what they held.
    pub fn drain(&mut self) -> (Vec<Box<dyn Launch>>, Vec<W>) {
        let (mut launches, mut held) = (Vec::new(), Vec::new());
        for entry in self.chains.iter_mut().flat_map(|chain| chain.entries.drain(..)) {
            launches.extend(entry.kernels.into_iter().chain(entry.ends));
            held.push(entry.held);
        }
        (launches, held)
    }
}

/// Work in graphs.
impl<W, G> Timeline<W, G> {
    /// Comes before a call's kernels are captured from `stream`. Once the graph has been destroyed, another
    /// thread calls `on_destroy`, which should take the graph from this timeline.
    ///
    /// # Safety
    /// `stream` must be a live stream that is being captured, and `on_destroy` must keep this timeline.
    pub unsafe fn begin_capture(
        &self,
        stream: Stream,
        on_destroy: impl Fn() + Send + Sync + 'static,
    ) -> Result<Capture> {
        let is_destroyed = Arc::new(AtomicBool::new(false));
        let token = GraphToken { is_destroyed: is_destroyed.clone(), on_destroy };
        // SAFETY: the caller's promise.
        let id = unsafe { self.device.keep_with_graph(stream, Box::new(token)) }?;
        Ok(Capture { id, stream, is_destroyed })
    }

    /// What is held by the last call that comes before this one, on its stream and in its graph.
    pub fn before(&self, capture: &Capture) -> Option<&G> {
        let is_before = |it: &Capture| (it.id, it.stream) == (capture.id, capture.stream);
        self.graphs.iter().rfind(|graph| is_before(&graph.capture)).map(|graph| &graph.held)
    }

    /// Comes after those kernels. It keeps `held` for the graph even if it fails.
    ///
    /// # Safety
    /// The capture's stream must still be live.
    pub unsafe fn end_capture(&mut self, capture: Capture, held: G) -> Result<()> {
        let stream = capture.stream;
        // SAFETY: the caller's promise.
        let end = unsafe {
            let is_capturing = self.device.check_stream(stream);
            is_capturing.and_then(|is| is.then(|| self.device.mark_replays(stream)).transpose())
        };
        let marked = end.as_ref().map(drop).map_err(Clone::clone);
        self.graphs.push(Graph { capture, end: end.ok().flatten(), held });
        marked
    }

    pub fn has_graphs(&self) -> bool {
        !self.graphs.is_empty()
    }

    /// What each call in a graph holds.
    pub fn graphs(&mut self) -> impl Iterator<Item = &mut G> {
        self.graphs.iter_mut().map(|graph| &mut graph.held)
    }

    /// Waits for every replay so far, and for no other work of the context's.
    pub fn wait_for_replays(&mut self) -> Result<()> {
        if self.graphs.is_empty() {
            return Ok(());
        }
        // A stream of ours waits for the replays so far. Polling their ends could go on for ever, beside a
        // thread that keeps starting more.
        let (stream, _lease) = self.device.lease_stream()?;
        for graph in &mut self.graphs {
            let Some(end) = &mut graph.end else { return self.device.synchronize() };
            // SAFETY: the stream is leased.
            unsafe { end.precede(stream) }?;
        }
        // SAFETY: the stream is leased.
        unsafe { self.device.mark(stream) }?.wait().map(drop)
    }

    /// Takes the calls whose graphs have been destroyed, and so have no replay left.
    pub fn take_destroyed(&mut self) -> Vec<G> {
        let destroyed = self.graphs.extract_if(.., |graph| graph.capture.is_destroyed.load(SeqCst));
        destroyed.map(|graph| graph.held).collect()
    }
}
