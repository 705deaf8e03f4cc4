//! A stripe's manifest: its members, their order and its unit. It is a stored format, which
//! `docs/stripes.md` describes.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
    time::UNIX_EPOCH,
};

use serde::{Deserialize, Serialize};

use super::{
    Member, Striping, Target, Volume, VolumeOptions,
    identity::{self, Found, Search},
};
use crate::{
    Error, Result, error,
    system::{NamespaceName, PciAddress},
};

const VERSION: u64 = 1;
/// Far more than any has, so that a data file that is named by mistake is not read whole.
const MOST_BYTES: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum Entry {
    /// A PCIe drive or a whole NVMe block device. Its last `address` only shortens the search.
    Nvme {
        model: String,
        serial: String,
        namespace: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        address: Option<String>,
    },
    /// A file or another block device. A relative `path` starts at the manifest's directory.
    File {
        path: PathBuf,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        serial: Option<String>,
    },
}

/// A stripe that can be opened again after its drives have been renumbered.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    version: u64,
    unit: u64,
    size: u64,
    members: Vec<Entry>,
    #[serde(skip)]
    path: PathBuf,
}

/// What stays with a file through a rename, and what no copy has: its inode and its time of birth.
fn serial_of(path: &Path) -> Option<String> {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let born = file.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(format!("{}-{}", file.ino(), born.as_nanos()))
}

/// Where a manifest really is, or will be.
fn directory_of(manifest: &Path) -> Result<PathBuf> {
    let real = fs::canonicalize(manifest).or_else(|_| path::absolute(manifest));
    real.and_then(|real| fs::canonicalize(real.parent().unwrap_or(&real))).map_err(|cause| {
        Error::os(format!("cannot find the directory of {}", manifest.display()), cause)
    })
}

impl Entry {
    fn of(member: &Member, directory: &Path) -> Result<Self> {
        let name = member.namespace.name();
        if let Some(NamespaceName { model, serial, id }) = identity::name_of(member) {
            let address = member.transport().pci_address().map(|address| address.to_string());
            return Ok(Self::Nvme { model, serial, namespace: id, address });
        }
        let nameless = || error!(Invalid, "{name} has no serial number to find it by");
        let file = member.file().ok_or_else(nameless)?;
        let path = if file.is_device() {
            path::absolute(file.path())
        } else {
            fs::canonicalize(file.path())
        };
        let path = path.map_err(|cause| Error::os(format!("cannot find {name}"), cause))?;
        // The kernel's own names go by the order in which it met the devices.
        if file.is_device() && path.parent() == Some(Path::new("/dev")) {
            return Err(nameless().with_help("name it by a link that lasts, as in /dev/disk/by-id"));
        }
        let serial = serial_of(&path);
        Ok(Self::File { path: path.strip_prefix(directory).unwrap_or(&path).into(), serial })
    }
}

impl Manifest {
    /// The text of a manifest for an open stripe, to be saved at `path`.
    pub fn describe(drive: &Volume, path: &Path) -> Result<String> {
        let striping = drive.striping();
        let unit = striping.ok_or_else(|| error!(Usage, "{} is no stripe", drive.name()))?.unit;
        let directory = directory_of(path)?;
        let members = drive.members().iter().map(|member| Entry::of(member, &directory));
        let members = members.collect::<Result<_>>()?;
        let manifest =
            Self { version: VERSION, unit, size: drive.bytes(), members, path: path.into() };
        let text = serde_json::to_string_pretty(&manifest);
        Ok(text.map_err(|why| error!(Invalid, "cannot describe {}: {why}", drive.name()))? + "\n")
    }

    /// Reads one.
    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let (name, mut text) = (path.display(), Vec::new());
        let failed = |cause| Error::os(format!("cannot read the manifest {name}"), cause);
        // Looking first matters: opening a pipe blocks.
        if !fs::metadata(path).map_err(failed)?.is_file() {
            return Err(error!(Invalid, "{name} is no stripe's manifest: it is not a file"));
        }
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES).read_to_end(&mut text))
            .map_err(failed)?;
        let malformed = |why: String| {
            error!(Invalid, "{name} is no stripe's manifest: {why}")
                .with_help("`nvm-ctl stripe` makes one")
        };
        let unparsed = |why: serde_json::Error| malformed(why.to_string());
        // Some editors put a byte-order mark first.
        let text = encoding_rs::UTF_8.decode(&text).0;
        let Versioned { version } = serde_json::from_str(&text).map_err(unparsed)?;
        if version != VERSION {
            return Err(error!(
                Unsupported,
                "{name} is a manifest of version {version}, and this nvm-gpu reads version {VERSION}"
            ));
        }
        let mut manifest: Self = serde_json::from_str(&text).map_err(unparsed)?;
        let striping = Striping { members: manifest.members.len() as u64, unit: manifest.unit };
        striping.check().map_err(|error| malformed(error.message().into()))?;
        let directory = directory_of(path)?;
        for member in &mut manifest.members {
            if let Entry::File { path, .. } = member {
                *path = directory.join(&path);
            }
        }
        Ok(Self { path: path.into(), ..manifest })
    }

    /// The members that it names by a path.
    pub fn paths(&self) -> Vec<PathBuf> {
        let path = |member: &Entry| match member {
            Entry::File { path, .. } => Some(path.clone()),
            Entry::Nvme { .. } => None,
        };
        self.members.iter().filter_map(path).collect()
    }

    /// Finds the members, wherever they are now, and opens the stripe.
    pub fn open(&self, options: &VolumeOptions) -> Result<Volume> {
        let what = format!("cannot open the stripe of {}", self.path.display());
        if options.namespace != VolumeOptions::default().namespace {
            return Err(error!(Usage, "{what}: a manifest names its own namespaces"));
        }
        self.assemble(options).map_err(|error| error.context(what))
    }

    /// A file that has taken another member's name is known by its serial.
    fn file_with(&self, serial: &str) -> Option<PathBuf> {
        self.paths().into_iter().find(|path| serial_of(path).as_deref() == Some(serial))
    }

    /// A copy has a new serial. If all members are copies, each is taken for what its name says; one
    /// among the originals has taken a member's place.
    fn check_serials(&self) -> Result<()> {
        let is_original = |member: &Entry| match member {
            Entry::Nvme { .. } => true,
            Entry::File { serial, .. } => {
                serial.as_ref().and_then(|it| self.file_with(it)).is_some()
            }
        };
        let replaced = self.members.iter().find_map(|member| match member {
            Entry::File { path, serial: Some(_) } if !is_original(member) && path.exists() => {
                Some(path)
            }
            _ => None,
        });
        match replaced.filter(|_| self.members.iter().any(is_original)) {
            None => Ok(()),
            Some(path) => Err(error!(
                Invalid,
                "{} is not the file that the stripe was made with, though other members are",
                path.display()
            )
            .with_help("put the member back; if this is a true copy of it, delete its \"serial\" in the manifest")),
        }
    }

    fn assemble(&self, options: &VolumeOptions) -> Result<Volume> {
        let (mut names, mut likely) = (Vec::new(), Vec::new());
        for member in &self.members {
            if let Entry::Nvme { model, serial, namespace, address } = member {
                names.push(NamespaceName {
                    model: model.clone(),
                    serial: serial.clone(),
                    id: *namespace,
                });
                likely.extend(address.as_deref().and_then(PciAddress::parse));
            }
        }
        identity::check_repeats(names.iter().map(|name| (name, name.to_string())))?;

        self.check_serials()?;
        let (mut names, mut search) = (names.iter(), None);
        let mut find = |member: &Entry| match member {
            Entry::Nvme { .. } => {
                let name = names.next().expect("each has a name");
                Ok((search.get_or_insert_with(|| Search::new(&likely)).find(name)?, name.id))
            }
            Entry::File { path, serial } => {
                let moved = serial.as_ref().and_then(|serial| self.file_with(serial));
                Ok((Found::Disk(moved.unwrap_or_else(|| path.clone())), 1))
            }
        };
        let found = self.members.iter().map(&mut find).collect::<Result<Vec<_>>>()?;
        let disks = found.iter().filter_map(|(found, _)| match found {
            Found::Disk(path) => Some(Target::Path(path.clone())),
            Found::Controller(_) => None,
        });
        identity::check_distinct(&disks.collect::<Vec<_>>())?;

        let open = |(number, (found, namespace)): (usize, &(Found, u32))| match found {
            Found::Disk(path) => {
                Member::open(&Target::Path(path.clone()), options, number, self.members.len())
            }
            Found::Controller(controller) => {
                options.require_no_engine()?;
                let options = VolumeOptions { namespace: *namespace, ..options.clone() };
                Member::on(controller, &options)
            }
        };
        let members = found.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        identity::check_serials(&members)?;
        Volume::striped(members, self.unit, Some(self.size))
    }
}
