//! An open drive of any kind.

use std::sync::Arc;

use super::{Manifest, Target, members};
use crate::{
    Result,
    driver::{Controller, Namespace, Striping},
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
    /// The software controller's threads poll, so they leave some CPUs to the program. A stripe's
    /// `members` share the rest.
    fn controller_threads(&self, members: usize) -> usize {
        let cpus = system::available_cpus();
        let beside_host_build = self.device.as_ref().is_some_and(|device| device.info().is_host());
        let all = if beside_host_build { cpus / 2 } else { cpus - 1 - cpus / 32 };
        all.div_ceil(members).clamp(1, 32)
    }

    /// For a drive that is no file or block device.
    pub(super) fn require_no_engine(&self) -> Result<()> {
        if self.engine != Engine::Auto {
            return Err(error!(Usage, "only a file or block device has an engine to choose"));
        }
        Ok(())
    }
}

/// A drive's name, the way to it, and its file.
type Connection = (String, Arc<dyn Transport>, Option<Arc<FileStore>>);

/// A namespace of a running controller or a stripe of them, and the files behind it.
#[derive(Clone)]
pub struct Drive {
    namespace: Namespace,
    /// Each member's, or none.
    files: Vec<Arc<FileStore>>,
}

impl Drive {
    /// Opens, resets and identifies a drive.
    pub fn open(target: &Target, options: &DriveOptions) -> Result<Self> {
        match target {
            Target::Manifest(path) => Manifest::load(path)?.open(options),
            Target::Stripe(targets) => Self::open_stripe(targets, Striping::USUAL_UNIT, options),
            one => Self::open_member(one, options, 0, 1),
        }
    }

    /// Opens each of `targets`, and stripes them in that order.
    pub fn open_stripe(targets: &[Target], unit: u64, options: &DriveOptions) -> Result<Self> {
        let striping = Striping { members: targets.len() as u64, unit };
        striping.check()?;
        members::check_distinct(targets)?;
        let open = |(number, target): (usize, &Target)| {
            let mut target = target.clone();
            if let Target::Emu(config) | Target::EmuGpu(config) = &mut target {
                config.origin = striping.origin(number);
            }
            Self::open_member(&target, options, number, targets.len())
        };
        Self::stripe(targets.iter().enumerate().map(open).collect::<Result<_>>()?, unit, None)
    }

    /// Stripes drives that are open. It holds `bytes`, or as much as they have room for.
    pub fn stripe(drives: Vec<Self>, unit: u64, bytes: Option<u64>) -> Result<Self> {
        members::check_serials(&drives)?;
        let sizes: Vec<_> = drives.iter().map(Self::bytes).collect();
        let namespaces = drives.iter().map(|drive| drive.namespace.clone()).collect();
        let files = drives.into_iter().flat_map(|drive| drive.files).collect();
        Ok(Self { namespace: Namespace::stripe(namespaces, &sizes, unit, bytes)?, files })
    }

    /// Opens one drive: member `number` of `members`.
    pub(super) fn open_member(
        target: &Target,
        options: &DriveOptions,
        number: usize,
        members: usize,
    ) -> Result<Self> {
        let (mut name, transport, file) = Self::connect(target, options, members)?;
        if members > 1 && matches!(target, Target::Emu(_) | Target::EmuGpu(_)) {
            name += &format!("#{number}");
        }
        Ok(Self {
            files: file.into_iter().collect(),
            ..Self::on_transport(&name, transport, options)?
        })
    }

    /// Opens only the controller, whatever namespaces it has.
    pub fn open_controller(target: &Target, options: &DriveOptions) -> Result<Arc<Controller>> {
        let (name, transport, _) = Self::connect(target, options, 1)?;
        Controller::open(&name, transport)
    }

    fn connect(target: &Target, options: &DriveOptions, members: usize) -> Result<Connection> {
        if !matches!(target, Target::Path(_)) {
            options.require_no_engine()?;
        }
        let threads = options.controller_threads(members);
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
            Target::Manifest(_) | Target::Stripe(_) => {
                Err(error!(Usage, "a stripe is several drives, and this needs one"))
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
        Self::on_controller(&Controller::open(name, transport)?, options)
    }

    pub(super) fn on_controller(
        controller: &Arc<Controller>,
        options: &DriveOptions,
    ) -> Result<Self> {
        let namespace = Namespace::open(controller, options.namespace, options.writable)?;
        Ok(Self { namespace, files: Vec::new() })
    }

    /// The namespace.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        self.namespace.name()
    }

    /// The way to its controller; of a stripe, the first member's. All are of one kind.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        self.namespace.controller().transport()
    }

    /// The file or block device that the software controller serves, unless it is a stripe.
    pub fn file(&self) -> Option<&Arc<FileStore>> {
        self.files.first().filter(|_| self.files.len() == 1)
    }

    /// Each member's file or block device, or none.
    pub fn files(&self) -> &[Arc<FileStore>] {
        &self.files
    }

    /// A stripe's members, each as a drive, or else itself alone.
    pub fn members(&self) -> impl Iterator<Item = Self> {
        self.namespace.members().iter().enumerate().map(|(number, namespace)| Self {
            namespace: namespace.clone(),
            files: self.files.get(number).cloned().into_iter().collect(),
        })
    }

    /// The bytes that it holds. A file's last block may be only partly among them.
    pub fn bytes(&self) -> u64 {
        let whole = self.namespace.blocks() << self.namespace.block_shift();
        self.file().map_or(whole, |file| file.backing().bytes())
    }
}
