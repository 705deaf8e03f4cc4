//! Opening one drive of any kind.

use std::sync::Arc;

use super::{Member, Target};
use crate::{
    Result,
    driver::{Controller, Namespace},
    error,
    log::log,
    soft::{
        Backend, EmuConfig, Shape, Threads, Workers,
        file::{Engine, FileStore, Joined, PageCache},
    },
    system,
    transport::{DriveKind, PcieTransport, SoftTransport, Transport},
};

/// Makes the backend of an `emu-gpu`, which lives outside this library.
pub type EmuGpuFactory = Arc<dyn Fn(&EmuConfig) -> Result<Box<dyn Backend>> + Send + Sync>;

/// How to open a volume.
#[derive(Clone)]
pub struct VolumeOptions {
    /// The namespace id.
    pub namespace: u32,
    /// Whether it may be written.
    pub writable: bool,
    /// How a file is read.
    pub engine: Engine,
    /// What reading a file adds to the page cache.
    pub page_cache: PageCache,
    /// The most threads of the software controller, which a stripe's members share.
    pub threads: usize,
    /// Without it, `emu-gpu` is refused.
    pub emu_gpu: Option<EmuGpuFactory>,
}

impl Default for VolumeOptions {
    fn default() -> Self {
        // The software controller's threads poll, so they leave some CPUs to the program.
        let cpus = system::available_cpus();
        let threads = (cpus - 1 - cpus / 32).max(1);
        Self {
            namespace: 1,
            writable: false,
            engine: Engine::Auto,
            page_cache: PageCache::Bypass,
            threads,
            emu_gpu: None,
        }
    }
}

impl VolumeOptions {
    fn threads_of(&self, members: usize) -> Threads {
        let all = self.threads.clamp(1, 32);
        Threads { workers: all.div_ceil(members), all }
    }

    /// For a drive that is no file or block device.
    pub(super) fn require_no_engine(&self) -> Result<()> {
        if self.engine != Engine::Auto {
            return Err(error!(Usage, "only a file or block device has an engine to choose"));
        }
        Ok(())
    }
}

/// A drive's name, its transport, and its file.
type Connection = (String, Arc<dyn Transport>, Option<Arc<FileStore>>);

fn connect(target: &Target, options: &VolumeOptions, members: usize) -> Result<Connection> {
    if !matches!(target, Target::Path(_)) {
        options.require_no_engine()?;
    }
    let threads = options.threads_of(members);
    let emulate = |kind: DriveKind, config: &EmuConfig, make: &dyn Fn(EmuConfig) -> Result<_>| {
        let shape = Shape { writable: options.writable, ..config.shape.clone() };
        let backend = make(EmuConfig { shape: shape.clone(), ..config.clone() })?;
        Ok((kind.to_string(), SoftTransport::new(kind, shape, backend) as _, None))
    };
    match (target, &options.emu_gpu) {
        (Target::Emu(EmuConfig { heads_only: true, .. }), _) => {
            Err(error!(Usage, "only emu-gpu has data=head"))
        }
        (Target::Emu(config), _) => emulate(DriveKind::Emu, config, &|config| {
            Ok(Box::new(Workers::emulate(config, threads)?))
        }),
        (Target::EmuGpu(config), Some(make)) => {
            emulate(DriveKind::EmuGpu, config, &|config| make(&config))
        }
        (Target::EmuGpu(_), None) => {
            Err(error!(Usage, "emu-gpu is only for nvm-gpu's own benchmarks and tests")
                .with_help("its resident kernel would block your program's CUDA calls; use emu"))
        }
        (Target::Manifest(_) | Target::Stripe(_), _) => {
            Err(error!(Usage, "a stripe is several drives, and this needs one"))
        }
        (Target::Pci(address), _) => {
            Ok((address.to_string(), PcieTransport::open(*address)?, None))
        }
        (Target::Node(node), _) => {
            Ok((node.display().to_string(), PcieTransport::open_node(node)?, None))
        }
        (Target::Path(path), _) => {
            let file = FileStore::open(path, options.writable, options.engine, options.page_cache)?;
            let workers = Box::new(Workers::new(file.shape(), file.clone(), threads)?);
            let transport = SoftTransport::new(DriveKind::File, file.shape(), workers);
            Ok((path.display().to_string(), transport, Some(file)))
        }
    }
}

/// Opens only a drive's controller, whatever namespaces it has.
pub fn open_controller(target: &Target, options: &VolumeOptions) -> Result<Arc<Controller>> {
    let (name, transport, _) = connect(target, options, 1)?;
    Controller::open(&name, transport)
}

impl Member {
    /// Opens, resets and identifies the drive that is to be member `index` of `members`.
    pub(super) fn open(
        target: &Target,
        options: &VolumeOptions,
        index: usize,
        members: usize,
    ) -> Result<Self> {
        let (mut name, transport, file) = connect(target, options, members)?;
        if members > 1 && matches!(target, Target::Emu(_) | Target::EmuGpu(_)) {
            name += &format!("#{index}");
        }
        log!(DEBUG, "opening {name}, a drive of the kind {}", transport.kind());
        Ok(Self { file, ..Self::on(&Controller::open(&name, transport)?, options)? })
    }

    /// Serves `joined` as a drive that messages call `name`.
    pub fn of_joined(name: &str, joined: Arc<Joined>, options: &VolumeOptions) -> Result<Self> {
        let workers =
            Box::new(Workers::new(joined.shape(), joined.clone(), options.threads_of(1))?);
        let controller =
            Controller::open(name, SoftTransport::new(DriveKind::File, joined.shape(), workers))?;
        Ok(Self { joined: Some(joined), ..Self::on(&controller, options)? })
    }

    /// Opens a namespace of a running controller.
    pub fn on(controller: &Arc<Controller>, options: &VolumeOptions) -> Result<Self> {
        let namespace = Namespace::open(controller, options.namespace, options.writable)?;
        Ok(Self { namespace, file: None, joined: None })
    }
}
