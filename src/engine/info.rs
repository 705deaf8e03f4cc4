//! Which path is in use, and why.

use crate::{
    nvme::volume::Storage,
    queue::{DoorbellKind, GpuQueues, Path},
};

/// How a drive's data reaches a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The path. One is chosen when a GPU first uses the drive, and until then this is `None`.
    pub path: Option<Path>,
    /// Why it is that path.
    pub reason: String,
    /// What makes it slower than it could be.
    pub warnings: Vec<String>,
}

impl Info {
    pub(crate) fn unused(storage: &Storage) -> Self {
        let mut warnings: Vec<_> =
            storage.file_sets().iter().flat_map(|files| files.warnings()).cloned().collect();
        if let Some(Err(refusal)) = storage.on_drive() {
            warnings.push(refusal.message().to_owned());
        }
        Self { path: None, reason: "no GPU has used it yet".into(), warnings }
    }

    pub(crate) fn in_place(storage: &Storage) -> Self {
        let reason = "the GPU reads the page cache in place, and has needed no CPU thread".into();
        Self { path: Some(Path::Staged), reason, ..Self::unused(storage) }
    }

    /// For files that are served by list. `unpinned` says why none of them is read in place, if that is so.
    pub(crate) fn by_list(storage: &Storage, unpinned: Option<&str>) -> Self {
        let reason = match unpinned {
            Some(why) => format!("CPU threads copy the bytes by list, since {why}"),
            None => {
                "the GPU reads pinned pages in place, and CPU threads copy the rest by list".into()
            }
        };
        Self { path: Some(Path::Staged), reason, ..Self::unused(storage) }
    }

    pub(crate) fn of(storage: &Storage, queues: &GpuQueues) -> Self {
        let mut warnings = Self::unused(storage).warnings;
        warnings.extend_from_slice(queues.warnings());
        if queues.doorbell() == DoorbellKind::Relayed {
            warnings.push("the GPU cannot ring the doorbells, so a CPU thread relays them".into());
        }
        Self { path: Some(queues.path()), reason: queues.reason().into(), warnings }
    }
}
