//! Opening one drive of any kind.

use std::sync::Arc;

use super::{ExtentMap, Member, Target, exported::ExportedFiles};
use crate::{
    Result, error,
    file::{Engine, FileStore, Files, Joined, PageCache},
    log::log,
    nvme::{
        driver::{Controller, Namespace},
        soft::{Backend, EmuConfig, Shape, Store, Threads, Workers},
        transport::{DriveKind, PcieTransport, SoftTransport, Transport},
    },
    system,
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
    /// Whether GPUs must, or must not, read files on an exported drive from that drive. `None` if they
    /// should where they can.
    pub from_drive: Option<bool>,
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
            from_drive: None,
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

/// A drive, before its controller has been started.
struct Connection {
    name: String,
    transport: Arc<dyn Transport>,
    file: Option<Arc<FileStore>>,
    on_drive: Option<Result<Arc<dyn ExtentMap>>>,
}

impl Connection {
    fn new(name: impl ToString, transport: Arc<dyn Transport>) -> Self {
        Self { name: name.to_string(), transport, file: None, on_drive: None }
    }

    /// A software controller of this shape for `files`, but with the block size of their export.
    fn to_files(
        name: impl ToString,
        files: Arc<impl Files + Store + 'static>,
        (mut shape, threads): (Shape, Threads),
        options: &VolumeOptions,
    ) -> Result<Self> {
        let may_use_drive = options.from_drive != Some(false) && options.engine == Engine::Auto;
        let find =
            || ExportedFiles::find(files.clone(), options.writable, options.from_drive.is_some());
        let on_drive = may_use_drive.then(find).flatten();
        if let Some(Ok(exported)) = &on_drive {
            shape = Shape::new(files.bytes(), exported.namespace().block_shift(), false);
        }
        let workers = Box::new(Workers::new(shape.clone(), files, threads)?);
        let on_drive = on_drive.map(|found| found.map(|it| Arc::new(it) as _));
        Ok(Self {
            on_drive,
            ..Self::new(name, SoftTransport::new(DriveKind::File, shape, workers))
        })
    }

    fn start(self, options: &VolumeOptions) -> Result<Member> {
        let Self { name, transport, file, on_drive } = self;
        log!(DEBUG, "opening {name}, a drive of the kind {}", transport.kind());
        Ok(Member { file, on_drive, ..Member::on(&Controller::open(&name, transport)?, options)? })
    }
}

fn connect(target: &Target, options: &VolumeOptions, members: usize) -> Result<Connection> {
    if !matches!(target, Target::Path(_)) {
        options.require_no_engine()?;
    }
    let threads = options.threads_of(members);
    let emulate = |kind: DriveKind, config: &EmuConfig, make: &dyn Fn(EmuConfig) -> Result<_>| {
        let shape = Shape { writable: options.writable, ..config.shape.clone() };
        let backend = make(EmuConfig { shape: shape.clone(), ..config.clone() })?;
        Ok(Connection::new(kind, SoftTransport::new(kind, shape, backend)))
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
        (Target::Pci(address), _) => Ok(Connection::new(address, PcieTransport::open(*address)?)),
        (Target::Node(node), _) => {
            Ok(Connection::new(node.display(), PcieTransport::open_node(node)?))
        }
        (Target::Path(path), _) => {
            let file = FileStore::open(path, options.writable, options.engine, options.page_cache)?;
            let served = Connection::to_files(
                path.display(),
                file.clone(),
                (file.shape(), threads),
                options,
            );
            Ok(Connection { file: Some(file), ..served? })
        }
    }
}

/// Opens only a drive's controller, whatever namespaces it has.
pub fn open_controller(target: &Target, options: &VolumeOptions) -> Result<Arc<Controller>> {
    target.served()?.map_or_else(|| own_controller(target, options), Ok)
}

/// The same with no server's help.
pub fn own_controller(target: &Target, options: &VolumeOptions) -> Result<Arc<Controller>> {
    let Connection { name, transport, .. } = connect(target, options, 1)?;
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
        // Each `emu` of a stripe is a drive of its own.
        if (members == 1 || !matches!(target, Target::Emu(_)))
            && let Some(controller) = target.served()?
        {
            options.require_no_engine()?;
            return Self::on(&controller, options);
        }
        let mut connection = connect(target, options, members)?;
        if members > 1 && matches!(target, Target::Emu(_) | Target::EmuGpu(_)) {
            connection.name += &format!("#{index}");
        }
        connection.start(options)
    }

    /// Serves `joined` as a drive that messages call `name`.
    pub fn of_joined(name: &str, joined: Arc<Joined>, options: &VolumeOptions) -> Result<Self> {
        let controller = (joined.shape(), options.threads_of(1));
        let member =
            Connection::to_files(name, joined.clone(), controller, options)?.start(options)?;
        Ok(Self { joined: Some(joined), ..member })
    }

    /// Opens a namespace of a running controller.
    pub fn on(controller: &Arc<Controller>, options: &VolumeOptions) -> Result<Self> {
        Namespace::open(controller, options.namespace, options.writable).map(Self::of)
    }
}
