//! `--soak`: each route that the machine allows, under load at every depth.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Error, ErrorKind, Result,
    internals::{
        cuda::Device,
        queue::{DoorbellKind, GpuQueues, Ordering, Path, Placement, QueueConfig, Route},
        units::Bytes,
        volume::Volume,
    },
};
use serde_json::{Value, json};

use super::load::{Load, Point, Sample};
use crate::{
    machine::preflight::{Check, Status},
    process,
    progress::Progress,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const SMALL_READ: u64 = 4096;
const SMALL_DEPTHS: [u32; 8] = [1, 8, 32, 64, 128, 256, 512, 1024];
/// Reads of a whole extent fill the link at this depth.
const LARGE_DEPTH: u32 = 64;
/// Rates that differ by less than this count as the same.
const NOISE: f64 = 0.03;

/// How one route did.
pub struct Trial {
    pub route: Route,
    doorbell: Option<DoorbellKind>,
    /// The small reads by depth, and then the large ones.
    points: Vec<Point>,
    error: Option<Error>,
}

impl Trial {
    fn total(&self, of: fn(&Point) -> u64) -> u64 {
        self.points.iter().map(of).sum()
    }

    pub fn reads(&self) -> u64 {
        self.total(|point| point.reads)
    }

    /// Whether every read completed, with the right bytes in place.
    pub fn is_sound(&self) -> bool {
        self.error.is_none() && self.total(|point| point.late + point.wrong) == 0
    }

    /// On a sound route: the least depth at which small reads are fastest, and the large reads.
    pub fn peaks(&self) -> Option<(&Point, &Point)> {
        let (large, small) = self.points.split_last().filter(|_| self.is_sound())?;
        let best = small.iter().map(|point| point.iops).fold(0.0, f64::max);
        Some((small.iter().find(|point| point.iops >= (1.0 - NOISE) * best)?, large))
    }

    pub fn has_failed(&self) -> bool {
        self.status() == Status::Fail
    }

    /// A route that cannot be set up has not failed.
    fn status(&self) -> Status {
        match self.error.as_ref().map(Error::kind) {
            _ if self.is_sound() => Status::Ok,
            Some(ErrorKind::Unsupported | ErrorKind::OutOfMemory) if self.reads() == 0 => {
                Status::Skip
            }
            _ => Status::Fail,
        }
    }

    /// `link` is the most bytes a second that the drive's link carries.
    pub fn check(&self, link: Option<u64>) -> Check {
        let doorbell = self.doorbell.map(|kind| format!(", {kind} doorbells")).unwrap_or_default();
        let (late, wrong) = (self.total(|it| it.late), self.total(|it| it.wrong));
        let counts = format!("{} reads, {wrong} wrong, {late} late", self.reads());
        let found = match (self.peaks(), &self.error) {
            (Some((small, large)), _) => {
                let median = |point: &Point| point.latency_ns.map_or(0.0, |it| it.p50 as f64 / 1e3);
                let share = |link| {
                    format!(", {:.0}% of the link", 100.0 * large.bytes_per_second / link as f64)
                };
                format!(
                    "{counts}; {}: {:.1} us alone, {:.0} a second at depth {}; {}: {:.2} GB/s{}",
                    Bytes(small.io_size),
                    median(&self.points[0]),
                    small.iops,
                    small.depth,
                    Bytes(large.io_size),
                    large.bytes_per_second / 1e9,
                    link.map(share).unwrap_or_default(),
                )
            }
            (None, Some(error)) if self.reads() == 0 => error.message().into(),
            (None, Some(error)) => format!("{counts}; then {}", error.message()),
            (None, None) => counts,
        };
        let help = match (&self.error, late, wrong) {
            (_, _, 1..) => Some("do not use this route; look for IOMMU and PCIe errors in dmesg"),
            (_, 1.., _) => Some("do not use this route: a completion can overtake its data"),
            (error, ..) => error.as_ref().and_then(Error::help),
        };
        let message = format!("{}{doorbell}: {found}", self.route);
        Check { help: help.map(Into::into), ..Check::new("soak", self.status(), message) }
    }

    /// The keys are an interface. A route that failed has no rates.
    pub fn to_json(&self) -> Value {
        let Route { path, sq, ordering, .. } = self.route;
        json!({
            "path": path.to_string(),
            "sq": sq.to_string(),
            "ordering": ordering.to_string(),
            "doorbell": self.doorbell.map(|kind| kind.to_string()),
            "status": self.status().to_string(),
            "error": self.error.as_ref().map(Error::message),
            "reads": self.reads(),
            "wrong": self.total(|it| it.wrong),
            "late": self.total(|it| it.late),
            "fastest_depth": self.peaks().map(|(small, _)| small.depth),
            "points": if self.is_sound() { &self.points[..] } else { &[] },
        })
    }
}

/// A drive that is ready to be soaked.
pub struct Soak<'a> {
    drive: &'a Volume,
    gpu: &'a Arc<dyn Device>,
    pub sample: Sample,
}

impl<'a> Soak<'a> {
    pub fn new(drive: &'a Volume, gpu: &'a Arc<dyn Device>) -> Result<Self> {
        Ok(Self { drive, gpu, sample: Sample::read(drive, gpu, TIMEOUT)? })
    }

    /// In the order of preference. Each gets relayed doorbells if the GPU's own do not work. No run,
    /// however long, could clear native ordering on a GPU that does not promise it.
    pub fn routes(&self) -> Vec<Route> {
        let all = [
            (Path::Direct, Placement::Gpu, Ordering::Native),
            (Path::Direct, Placement::Host, Ordering::Native),
            (Path::Direct, Placement::Gpu, Ordering::Read),
            (Path::Staged, Placement::Host, Ordering::Native),
        ];
        let routes = all.map(|(path, sq, ordering)| Route { path, sq, ordering, relay: false });
        let is_allowed = |route: &Route| {
            self.gpu.info().orders_peer_writes || route.is_staged() || route.has_ordering_queue()
        };
        routes.into_iter().filter(is_allowed).collect()
    }

    /// It fails only if it is interrupted.
    pub fn run(&self, route: Route, duration: Duration) -> Result<Trial> {
        let mut trial = Trial { route, doorbell: None, points: Vec::new(), error: None };
        trial.error = process::interruptible(|| self.fill(&mut trial, duration)).err();
        process::check_interrupt().map(|()| trial)
    }

    fn fill(&self, trial: &mut Trial, duration: Duration) -> Result<()> {
        let (Route { path, sq, ordering, .. }, extent) = (trial.route, self.sample.extent_bytes);
        let warps = self.gpu.info().resident_threads / 32;
        let depths: Vec<_> = SMALL_DEPTHS.into_iter().filter(|&depth| depth <= warps).collect();
        let share = duration / (depths.len() as u32 + 1);
        let small = SMALL_READ.max(self.drive.block_bytes()).min(extent);
        let (progress, start) =
            (Progress::new(&trial.route.to_string(), None, Some(duration)), Instant::now());
        for (io_size, depths) in [(small, depths), (extent, vec![LARGE_DEPTH.min(warps)])] {
            let deepest = depths[depths.len() - 1];
            let config = QueueConfig {
                path: Some(path),
                sq: Some(sq),
                ordering: Some(ordering),
                in_flight: Some(deepest),
                threads: 32 * u64::from(deepest),
                request_bytes: io_size,
                timeout: TIMEOUT,
                poison: true,
                // The soak can tell late data from lost data.
                checks_first_read: false,
                ..QueueConfig::default()
            };
            let equip = |queues| Load::new(queues, &self.sample, io_size, deepest);
            let mut load = GpuQueues::open_with(self.gpu, self.drive, &config, equip)?;
            trial.doorbell = Some(load.queues.doorbell());
            for depth in depths {
                trial.points.push(load.run(depth, share, || progress.show(0, start.elapsed()))?);
            }
        }
        Ok(())
    }
}
