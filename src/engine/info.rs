//! Which path is in use, and why.

use crate::{
    nvme::volume::Volume,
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
    pub(super) fn unused(volume: &Volume) -> Self {
        let warnings = volume.files().flat_map(|file| file.warnings()).cloned();
        let refusal = volume.on_drive().and_then(Result::err).map(|it| it.message().to_owned());
        let warnings = warnings.chain(refusal).collect();
        Self { path: None, reason: "no GPU has used it yet".into(), warnings }
    }

    pub(super) fn in_place(volume: &Volume) -> Self {
        let reason = "the GPU reads the page cache in place, and has needed no command".into();
        Self { path: Some(Path::Staged), reason, ..Self::unused(volume) }
    }

    pub(super) fn of(queues: &GpuQueues) -> Self {
        let mut warnings = Self::unused(queues.volume()).warnings;
        warnings.extend_from_slice(queues.warnings());
        if queues.doorbell() == DoorbellKind::Relayed {
            warnings.push("the GPU cannot ring the doorbells, so a CPU thread relays them".into());
        }
        Self { path: Some(queues.path()), reason: queues.reason().into(), warnings }
    }
}
