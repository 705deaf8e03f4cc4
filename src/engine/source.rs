//! What every user of an open drive shares: its storage, its coherence, and the choices for its queues.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{coherence::Coherence, info::Info};
use crate::{
    Result,
    cuda::{Device, DeviceInfo},
    error,
    file::Warmer,
    nvme::volume::Storage,
    queue::{GpuQueues, Path, QueueConfig},
};

/// The choices that a drive was opened with, for its GPUs.
#[derive(Clone, Copy, Default)]
pub struct GpuOptions {
    /// The path that was asked for by name.
    pub path: Option<Path>,
    /// The most bytes of its files to pin.
    pub pin_bytes: u64,
    /// The most commands that a set of queues has in flight on each member.
    pub in_flight: Option<u32>,
    /// The most threads that serve its lists.
    pub threads: usize,
}

/// A program's own queues, whose unchecked launches may be writing.
pub trait Launches: Send + Sync {
    /// Waits for those launches, and keeps their failure.
    fn settle(&self) -> Result<()>;
}

pub struct Source {
    pub coherence: Arc<Coherence>,
    pub options: GpuOptions,
    /// Why files that were to be pinned cannot be.
    pin_refusal: Option<String>,
    /// The path of the queues or lists that were made last, or the page cache if a GPU has used only that.
    latest: Mutex<Info>,
    launches: Mutex<Vec<Weak<dyn Launches>>>,
}

/// Whether GPUs must, or should try to, have the drive itself move their data.
fn is_direct(storage: &Storage, options: &GpuOptions) -> bool {
    options.path == Some(Path::Direct) || matches!(storage.on_drive(), Some(Ok(_)))
}

impl Source {
    pub fn new(storage: Storage, options: GpuOptions) -> Self {
        // The page cache stands in front of the staged path, and a path that is named never degrades.
        let is_direct = is_direct(&storage, &options);
        let warmer = match storage.only_file_set() {
            _ if is_direct || storage.file_sets().is_empty() || storage.bytes() == 0 => Ok(None),
            Some(files) => Warmer::new(files, options.pin_bytes, storage.timeout()).map(Some),
            None => Err(error!(Unsupported, "it is a stripe")),
        };
        let pin_refusal = warmer.as_ref().err().filter(|_| options.pin_bytes > 0);
        Self {
            pin_refusal: pin_refusal.map(|error| error.message().into()),
            latest: Mutex::new(Info::unused(&storage)),
            coherence: Coherence::new(Arc::new(storage), warmer.ok().flatten()),
            options,
            launches: Mutex::default(),
        }
    }

    pub fn storage(&self) -> &Storage {
        &self.coherence.storage
    }

    /// Whether batches ask it by list, and not by command.
    pub fn serves_by_list(&self) -> bool {
        self.storage().files().is_some() && !is_direct(self.storage(), &self.options)
    }

    /// How lists and pins serve `device`.
    pub fn info_of_lists(&self, device: &DeviceInfo) -> Info {
        let unpinned = match (device.check_pins(), self.coherence.pins()) {
            (Err(refusal), _) => Some(refusal.message().to_owned()),
            (Ok(()), Some(_)) => None,
            (Ok(()), None) if self.options.pin_bytes > 0 => {
                Some("the files cannot be pinned".into())
            }
            (Ok(()), None) => Some("no pins were asked for".into()),
        };
        Info::by_list(self.storage(), unpinned.as_deref())
    }

    /// Records that `device` has begun to use lists.
    pub fn note_lists(&self, device: &DeviceInfo) {
        *self.latest.lock() = self.info_of_lists(device);
    }

    /// Makes queues on a route that also has room for the buffers that `equip` adds.
    pub fn open_queues<T>(
        &self,
        device: &Arc<dyn Device>,
        config: QueueConfig,
        equip: impl Fn(GpuQueues) -> Result<T>,
    ) -> Result<T> {
        let config = QueueConfig {
            timeout: self.storage().timeout(),
            path: config.path.or(self.options.path),
            in_flight: self.options.in_flight,
            leave_room: true,
            ..config
        };
        GpuQueues::open_with(device, self.storage().volume()?, &config, |queues| {
            let info = Info::of(self.storage(), &queues);
            equip(queues).inspect(|_| *self.latest.lock() = info)
        })
    }

    /// Has the drive's flushes wait for `launches`.
    pub fn add_launches(&self, launches: Weak<dyn Launches>) {
        let mut all = self.launches.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(launches);
    }

    /// Waits for the unchecked launches of the program's own queues.
    pub fn settle_launches(&self) -> Result<()> {
        let all: Vec<_> = self.launches.lock().iter().filter_map(Weak::upgrade).collect();
        all.iter().try_for_each(|launches| launches.settle())
    }

    /// Records that a GPU has begun to use the drive, in place until it makes queues or lists.
    pub fn note_in_place(&self) {
        let mut latest = self.latest.lock();
        if latest.path.is_none() && self.coherence.pins().is_some() {
            *latest = Info::in_place(self.storage());
        }
    }

    /// `own`, or else the latest, with what now keeps reads from being served in place.
    pub fn info(&self, own: Option<Info>) -> Info {
        let mut info = own.unwrap_or_else(|| self.latest.lock().clone());
        let why = self.pin_refusal.clone().or_else(|| self.coherence.warmer.as_ref()?.obstacle());
        info.warnings.extend(why.map(|why| format!("cached rows need CPU threads: {why}")));
        info
    }
}
