//! Choosing a route: the best that the topology suits, and that works.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    GpuQueues, Path, QueueConfig,
    mapped_file::MappedFile,
    peers::PeerSupport,
    probe::PROBE,
    route::{Candidates, Route},
};
use crate::{
    Error, ErrorKind, Result,
    cuda::{Device, Kernel},
    error,
    log::log,
    nvme::volume::{Member, Volume},
    system::{Machine, PciAddress},
};

/// A GPU, the drives of a volume, and a route between them.
type Link = (Option<String>, Vec<Option<PciAddress>>, Route);

/// The links whose first read failed where that of another route then worked. The hardware stays as
/// it is, so this process does not try them again.
static BROKEN: Mutex<Vec<(Link, Error)>> = Mutex::new(Vec::new());

/// Whether another route could avoid `error`.
fn may_be_the_routes(error: &Error, volume: &Volume) -> bool {
    match error.kind() {
        ErrorKind::Unsupported => true,
        ErrorKind::Usage | ErrorKind::Invalid | ErrorKind::Aborted => false,
        // Only hardware has routes that fail. Elsewhere a failure is the drive's own.
        _ => volume.crosses_pcie(),
    }
}

impl GpuQueues {
    /// Makes queues on the best route that `config` allows and that works.
    pub fn open(device: &Arc<dyn Device>, volume: &Volume, config: &QueueConfig) -> Result<Self> {
        Self::open_with(device, volume, config, Ok)
    }

    /// The same, and has `equip` add their buffers. If those do not fit a route, it takes the next.
    pub fn open_with<T>(
        device: &Arc<dyn Device>,
        volume: &Volume,
        config: &QueueConfig,
        mut equip: impl FnMut(Self) -> Result<T>,
    ) -> Result<T> {
        let Some(found) = volume.on_drive().filter(|_| config.path != Some(Path::Staged)) else {
            return Self::try_routes(device, (volume, None), config, Vec::new(), &mut equip);
        };
        let from_drive = found.and_then(|map| {
            let (drive, file) =
                (Volume::from(Member::of(map.namespace().clone())), MappedFile::new(volume, map));
            Self::try_routes(device, (&drive, Some(file)), config, Vec::new(), &mut equip)
        });
        match from_drive {
            Err(error) if config.named_path().is_none() && error.kind() != ErrorKind::Aborted => {
                let staged = QueueConfig { path: Some(Path::Staged), ..config.clone() };
                Self::try_routes(
                    device,
                    (volume, None),
                    &staged,
                    vec![error.message().into()],
                    &mut equip,
                )
            }
            result => result,
        }
    }

    /// Tries the routes to the drives of `volume`. Only the direct ones can read a `file` on those.
    /// `refusals` says why better routes are not taken.
    fn try_routes<T>(
        device: &Arc<dyn Device>,
        (volume, file): (&Volume, Option<MappedFile>),
        config: &QueueConfig,
        mut refusals: Vec<String>,
        equip: &mut impl FnMut(Self) -> Result<T>,
    ) -> Result<T> {
        let (gpu, name) = (device.info(), volume.name());
        let support = PeerSupport::of(&Machine::this(), gpu, volume);
        let Candidates { mut routes, ruled_out } = Candidates::new(gpu, volume, config, support)?;
        if let Some(why) = ruled_out.as_ref().filter(|_| file.is_some()) {
            return Err(error!(Unsupported, "{why}"));
        }
        routes.retain(|route| file.is_none() || !route.is_staged());
        refusals.extend(ruled_out);
        let probe = Kernel::load(&**device, &PROBE, &[])?;
        let drives: Vec<_> = volume.transports().map(|transport| transport.pci_address()).collect();
        let mut broken = Vec::new();
        loop {
            let route = routes.remove(0);
            let link = (gpu.pci_address.clone(), drives.clone(), route);
            let mut attempt = || {
                if let Some((_, error)) = BROKEN.lock().iter().find(|(known, _)| *known == link) {
                    return Err(error.clone());
                }
                let mut queues = Self::create(
                    device,
                    (volume, file.as_ref().map(MappedFile::again)),
                    config,
                    route,
                )?;
                queues.probe(&probe, config.checks_first_read).inspect_err(|error| {
                    if drives.iter().all(Option::is_some) && error.kind() != ErrorKind::OutOfMemory
                    {
                        broken.push((link.clone(), error.clone()));
                    }
                })?;
                for (link, error) in broken.drain(..) {
                    log!(
                        DEBUG,
                        "{name}: the route {} is broken, and will not be tried again",
                        link.2
                    );
                    BROKEN.lock().push((link, error));
                }
                queues.announce(config, &refusals);
                equip(queues)
            };
            let error = match attempt() {
                Ok(equipped) => return Ok(equipped),
                Err(error) => error,
            };
            if error.kind() == ErrorKind::OutOfMemory {
                routes.retain(|next| next.path != route.path);
            }
            if routes.is_empty() || !may_be_the_routes(&error, volume) {
                return Err(match error.kind() {
                    ErrorKind::Unsupported => {
                        error.context(format!("cannot use the {} path", route.path))
                    }
                    _ => error,
                });
            }
            log!(DEBUG, "{name}: falling back from {route}: {}", error.message());
            if !refusals.iter().any(|earlier| earlier == error.message()) {
                refusals.push(error.message().to_owned());
            }
        }
    }

    /// Records and logs why the queues have their route.
    fn announce(&mut self, config: &QueueConfig, refusals: &[String]) {
        let (gpu, name) = (self.device.info(), self.volume().name().to_owned());
        self.reason = match (config.path, refusals.is_empty()) {
            (_, false) => refusals.join("; "),
            (Some(_), true) => "as asked".into(),
            (None, true) if self.volume.crosses_pcie() && gpu.pci_address.is_none() => {
                "host memory plays the GPU's, so this is no peer DMA".into()
            }
            (None, true) => "the drive can write GPU memory".into(),
        };
        let pins = self.volume.transports().find_map(|transport| transport.gpu_pins());
        if let Some(way) = pins.filter(|_| self.path() == Path::Direct) {
            self.reason += &format!("; GPU memory is pinned by {way}");
        }
        let (gpu, path, bells, why) = (&gpu.name, self.path(), self.doorbell(), &self.reason);
        log!(INFO, "{name} to {gpu}: the {path} path, with {bells} doorbells ({why})");
        self.warnings.iter().for_each(|warning| log!(WARN, "{name}: {warning}"));
    }
}
