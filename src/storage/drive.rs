//! An open drive of any kind.

use std::sync::Arc;

use super::Target;
use crate::{
    Result,
    driver::{Controller, Namespace},
    error,
    gpu::{Device, emu::EmuGpu},
    soft::{
        EmuConfig, Shape, Workers,
        file::{Engine, FileStore},
    },
    system,
    transport::{DriveKind, PcieTransport, SoftTransport, Transport},
};

/// How to open a drive.
#[derive(Clone)]
pub struct DriveOptions {
    /// The namespace id.
    pub namespace: u32,
    /// Whether it may be written.
    pub writable: bool,
    /// How a file is read.
    pub engine: Engine,
    /// The GPU that will use it. `emu-gpu` runs there.
    pub device: Option<Arc<dyn Device>>,
}

impl Default for DriveOptions {
    fn default() -> Self {
        Self { namespace: 1, writable: false, engine: Engine::Auto, device: None }
    }
}

impl DriveOptions {
    /// The software controller's threads poll, so they leave some CPUs to the program.
    fn controller_threads(&self) -> usize {
        let cpus = system::available_cpus();
        let beside_host_build = self.device.as_ref().is_some_and(|device| device.info().is_host());
        if beside_host_build { cpus / 2 } else { cpus - 1 - cpus / 32 }.clamp(1, 32)
    }
}

/// A drive's name, the way to it, and its file.
type Connection = (String, Arc<dyn Transport>, Option<Arc<FileStore>>);

/// A namespace of a running controller, and the file behind it if there is one.
#[derive(Clone)]
pub struct Drive {
    namespace: Namespace,
    file: Option<Arc<FileStore>>,
}

impl Drive {
    /// Opens, resets and identifies a drive.
    pub fn open(target: &Target, options: &DriveOptions) -> Result<Self> {
        let (name, transport, file) = Self::connect(target, options)?;
        Ok(Self { file, ..Self::on_transport(&name, transport, options)? })
    }

    /// Opens only the controller, whatever namespaces it has.
    pub fn open_controller(target: &Target, options: &DriveOptions) -> Result<Arc<Controller>> {
        let (name, transport, _) = Self::connect(target, options)?;
        Controller::open(&name, transport)
    }

    fn connect(target: &Target, options: &DriveOptions) -> Result<Connection> {
        if options.engine != Engine::Auto && !matches!(target, Target::Path(_)) {
            return Err(error!(Usage, "only a file or block device has an engine to choose"));
        }
        let threads = options.controller_threads();
        let opened = |config: &EmuConfig| {
            let shape = Shape { writable: options.writable, ..config.shape.clone() };
            (shape.clone(), EmuConfig { shape, ..config.clone() })
        };
        match target {
            Target::Emu(EmuConfig { heads_only: true, .. }) => {
                Err(error!(Usage, "only emu-gpu has data=head"))
            }
            Target::Emu(config) => {
                let (shape, config) = opened(config);
                let transport =
                    SoftTransport::new(DriveKind::Emu, shape, Workers::emulate(config, threads)?);
                Ok(("emu".into(), transport, None))
            }
            Target::EmuGpu(config) => {
                let (shape, config) = opened(config);
                let device =
                    options.device.as_ref().ok_or_else(|| error!(Usage, "emu-gpu needs a GPU"))?;
                let transport =
                    SoftTransport::new(DriveKind::EmuGpu, shape, EmuGpu::new(device, &config)?);
                Ok(("emu-gpu".into(), transport, None))
            }
            Target::Pci(address) => Ok((address.to_string(), PcieTransport::open(*address)?, None)),
            Target::Node(node) => {
                Ok((node.display().to_string(), PcieTransport::open_node(node)?, None))
            }
            Target::Path(path) => {
                let file = FileStore::open(path, options.writable, options.engine)?;
                let workers = Workers::new(file.shape(), file.clone(), threads)?;
                let transport = SoftTransport::new(DriveKind::File, file.shape(), workers);
                Ok((path.display().to_string(), transport, Some(file)))
            }
        }
    }

    /// Opens the drive behind any transport. Messages call it `name`.
    pub fn on_transport(
        name: &str,
        transport: Arc<dyn Transport>,
        options: &DriveOptions,
    ) -> Result<Self> {
        let controller = Controller::open(name, transport)?;
        Ok(Self {
            namespace: Namespace::open(&controller, options.namespace, options.writable)?,
            file: None,
        })
    }

    /// The namespace.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        self.namespace.controller().name()
    }

    /// The way to its controller.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        self.namespace.controller().transport()
    }

    /// The file or block device that the software controller serves.
    pub fn file(&self) -> Option<&Arc<FileStore>> {
        self.file.as_ref()
    }

    /// The bytes that it holds. A file's last block may be only partly among them.
    pub fn bytes(&self) -> u64 {
        let whole = self.namespace.blocks() << self.namespace.block_shift();
        self.file.as_ref().map_or(whole, |file| file.backing().bytes())
    }
}
