//! What a `--ctrl` string names.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use crate::{
    Result, error,
    nvme::{soft::EmuConfig, transport::PcieTransport},
    system::PciAddress,
};

/// A drive, not yet opened.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// `emu[:k=v,...]`.
    Emu(EmuConfig),
    /// `emu-gpu[:k=v,...]`.
    EmuGpu(EmuConfig),
    /// `0000:05:00.0` or `05:00.0`.
    Pci(PciAddress),
    /// `/dev/libnvmN`, or a link to it.
    Node(PathBuf),
    /// `stripe:FILE`.
    Manifest(PathBuf),
    /// Several names: a stripe of those drives, in that order, with the usual unit.
    Stripe(Vec<Target>),
    /// Anything else. A file that is called `emu` is `./emu`.
    Path(PathBuf),
}

impl Target {
    /// Parses a name.
    pub fn parse(name: &OsStr) -> Result<Self> {
        let text = name.to_string_lossy();
        if let Some(address) = PciAddress::parse(&text) {
            return Ok(Self::Pci(address));
        }
        if let Some(path) = name.as_bytes().strip_prefix(b"stripe:") {
            if path.is_empty() {
                return Err(error!(Usage, "stripe: needs a manifest's path after it")
                    .with_help("`nvm-ctl stripe` makes one"));
            }
            return Ok(Self::Manifest(OsStr::from_bytes(path).into()));
        }
        let (kind, keys) = text.split_once(':').unwrap_or((&text, ""));
        let config = || EmuConfig::parse(keys).map_err(|error| error.context(kind));
        Ok(match kind {
            "emu" => Self::Emu(config()?),
            "emu-gpu" => Self::EmuGpu(config()?),
            _ if PcieTransport::is_node(name.as_ref()) => Self::Node(name.into()),
            _ => Self::Path(name.into()),
        })
    }

    /// Parses one name, or a stripe's.
    pub fn parse_all(names: &[impl AsRef<OsStr>]) -> Result<Self> {
        match names {
            [] => Err(error!(Usage, "the list of drives is empty")),
            [name] => Self::parse(name.as_ref()),
            _ => {
                let member = |name: &OsStr| match Self::parse(name)? {
                    Self::Manifest(_) => Err(error!(
                        Usage,
                        "{} is a stripe, and cannot be a member of another",
                        name.display()
                    )),
                    member => Ok(member),
                };
                names
                    .iter()
                    .map(|name| member(name.as_ref()))
                    .collect::<Result<_>>()
                    .map(Self::Stripe)
            }
        }
    }

    /// The members of a list, or else this target alone.
    pub fn members(&self) -> &[Self] {
        match self {
            Self::Stripe(members) => members,
            one => std::slice::from_ref(one),
        }
    }

    /// The `name` that it was parsed from, with any path in it made absolute.
    pub fn lasting_name(&self, name: &OsStr) -> OsString {
        let absolute = |path| env::current_dir().unwrap_or_default().join(path).into_os_string();
        match self {
            Self::Path(path) | Self::Node(path) => absolute(path),
            Self::Manifest(path) => ["stripe:".into(), absolute(path)].join(OsStr::new("")),
            _ => name.into(),
        }
    }

    /// Whether it runs on a GPU.
    pub fn needs_gpu(&self) -> bool {
        self.members().iter().any(|member| matches!(member, Self::EmuGpu(_)))
    }
}
