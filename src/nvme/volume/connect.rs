//! Opening one drive of any kind.

use std::sync::Arc;

use super::{ExtentMap, Member, Target, exported::ExportedFiles};
use crate::{
    Result, error,
    file::{Engine, FileOptions, FileSet, PageCache},
    log::log,
    nvme::{
        driver::{Controller, Namespace},
        soft::{self, Backend, EmuConfig, Shape, Threads, Workers},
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
    /// The most threads that poll for one drive.
    pub fn polling_threads(&self) -> usize {
        self.threads.clamp(1, 32)
    }

    fn threads_of(&self, members: usize) -> Threads {
        let all = self.polling_threads();
        Threads { workers: all.div_ceil(members), all }
    }

    pub(super) fn for_files(&self) -> FileOptions {
        FileOptions { writable: self.writable, engine: self.engine, page_cache: self.page_cache }
    }

    /// For a drive that is no file or block device.
    pub(super) fn require_no_engine(&self) -> Result<()> {
        if self.engine != Engine::Auto {
            return Err(error!(Usage, "only a file or block device has an engine to choose"));
        }
        Ok(())
    }
}

/// A file set that has no controller yet.
#[derive(Clone)]
pub(super) struct FileDrive {
    pub files: Arc<FileSet>,
    /// If the files are on an exported drive: their blocks there, or why a GPU cannot read those.
    pub on_drive: Option<Result<Arc<dyn ExtentMap>>>,
    threads: Threads,
}

impl FileDrive {
    /// For `files` as one of `members` in a stripe, or alone.
    pub fn new(files: Arc<FileSet>, options: &VolumeOptions, members: usize) -> Self {
        let mut on_drive = None;
        if options.from_drive != Some(false) && options.engine == Engine::Auto && files.bytes() > 0
        {
            let found = ExportedFiles::find(files.clone(), options.from_drive.is_some());
            on_drive = found.map(|found| found.map(|exported| Arc::new(exported) as _));
        }
        Self { files, on_drive, threads: options.threads_of(members) }
    }

    /// Files that GPUs read from an export have its blocks.
    pub fn block_shift(&self) -> u32 {
        match &self.on_drive {
            Some(Ok(exported)) => exported.namespace().block_shift(),
            _ => self.files.block_shift(),
        }
    }

    /// Makes a software controller for the files.
    pub fn connect(&self) -> Result<Connection> {
        let (shape, workers) = soft::serve_files(&self.files, self.block_shift(), self.threads)?;
        let transport = SoftTransport::new(DriveKind::File, shape, Box::new(workers));
        Ok(Connection {
            files: Some(self.clone()),
            ..Connection::new(self.files.name(), transport)
        })
    }
}

/// A drive, before its controller has been started.
pub(super) struct Connection {
    name: String,
    transport: Arc<dyn Transport>,
    files: Option<FileDrive>,
}

impl Connection {
    fn new(name: impl ToString, transport: Arc<dyn Transport>) -> Self {
        Self { name: name.to_string(), transport, files: None }
    }

    pub fn start(self, options: &VolumeOptions) -> Result<Member> {
        let Self { name, transport, files } = self;
        log!(DEBUG, "opening {name}, a drive of the kind {}", transport.kind());
        let mut member = Member::on(&Controller::open(&name, transport)?, options)?;
        if let Some(FileDrive { files, on_drive, .. }) = files {
            (member.files, member.on_drive) = (Some(files), on_drive);
        }
        Ok(member)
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
            let files = FileSet::open(path, options.for_files())?;
            if files.bytes() == 0 {
                return Err(error!(Invalid, "{} is empty", path.display()));
            }
            FileDrive::new(files, options, members).connect()
        }
    }
}

/// Opens only a drive's controller, whatever namespaces it has.
pub fn open_controller(target: &Target, options: &VolumeOptions) -> Result<Arc<Controller>> {
    target.served()?.map_or_else(|| own_controller(target, options), Ok)
}

/// Opens a drive's controller with no server's help.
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

    /// Opens a namespace of a running controller.
    pub fn on(controller: &Arc<Controller>, options: &VolumeOptions) -> Result<Self> {
        Namespace::open(controller, options.namespace, options.writable).map(Self::of)
    }
}
