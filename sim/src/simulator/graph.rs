//! CUDA graphs: a stream that is being captured records its kernels, and each replay launches them.

use std::{collections::BTreeMap, sync::Arc, thread, time::Duration};

use nvm_gpu::{
    Result,
    internals::{
        cuda::{Device, Launch, Stream},
        dma::Guard,
    },
};
use parking_lot::Mutex;

/// One step of a graph. A replay calls it to put that step on the stream.
pub type Node = Box<dyn Fn() -> Result<Box<dyn Launch>> + Send>;

#[derive(Default)]
struct Recording {
    nodes: Vec<Node>,
    /// What is kept for as long as the graph lives.
    owners: Vec<Guard>,
}

/// The streams that are being captured, by their handles. Leased handles are unique in the process.
static RECORDINGS: Mutex<BTreeMap<usize, Recording>> = Mutex::new(BTreeMap::new());

pub fn is_capturing(stream: Stream) -> bool {
    RECORDINGS.lock().contains_key(&stream.0)
}

fn with_recording(stream: Stream, change: impl FnOnce(&mut Recording)) {
    change(RECORDINGS.lock().get_mut(&stream.0).expect("the stream is being captured"));
}

pub fn add_node(stream: Stream, node: Node) {
    with_recording(stream, |recording| recording.nodes.push(node));
}

pub fn keep(stream: Stream, owner: Guard) {
    with_recording(stream, |recording| recording.owners.push(owner));
}

/// Stands for one point of a graph in its latest replay. It has ended while there has been none.
#[derive(Clone, Default)]
pub struct ReplayMark(Arc<Mutex<Option<Box<dyn Launch>>>>);

impl ReplayMark {
    /// Has the mark stand for `launch` from now on, and returns what it stood for before.
    pub fn replace(&self, launch: Box<dyn Launch>) -> Box<dyn Launch> {
        self.0.lock().replace(launch).unwrap_or_else(|| Box::new(Self::default()))
    }
}

impl Launch for ReplayMark {
    fn poll(&mut self) -> Result<Option<Duration>> {
        self.0.lock().as_mut().map_or(Ok(Some(Duration::ZERO)), |launch| launch.poll())
    }

    unsafe fn precede(&mut self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.lock().as_mut().map_or(Ok(()), |launch| unsafe { launch.precede(stream) })
    }
}

/// Captured work of a simulator. Dropping it waits for its replays, and destroys it.
pub struct Graph {
    /// The replays that have not been waited for.
    launches: Vec<Box<dyn Launch>>,
    recording: Recording,
}

impl Graph {
    /// Captures what `record` puts on the stream that it is given.
    pub fn capture(device: &dyn Device, record: impl FnOnce(Stream) -> Result<()>) -> Result<Self> {
        assert!(device.info().is_simulator(), "only the simulator's graphs are made here");
        let (stream, lease) = device.lease_stream()?;
        RECORDINGS.lock().insert(stream.0, Recording { nodes: Vec::new(), owners: vec![lease] });
        let recorded = record(stream);
        let recording = RECORDINGS.lock().remove(&stream.0).expect("it was just inserted");
        let graph = Self { launches: Vec::new(), recording };
        recorded.map(|()| graph)
    }

    /// Starts a replay, after the earlier ones.
    pub fn start(&mut self) -> Result<()> {
        for node in &self.recording.nodes {
            self.launches.push(node()?);
        }
        Ok(())
    }

    /// Replays the graph, and waits for that.
    pub fn replay(&mut self) -> Result<()> {
        self.start()?;
        self.launches.drain(..).try_for_each(|mut launch| launch.wait().map(drop))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.launches.clear();
        // CUDA releases what a graph owns on a thread of its own.
        let owners = std::mem::take(&mut self.recording.owners);
        let _ = thread::spawn(|| drop(owners)).join();
    }
}
