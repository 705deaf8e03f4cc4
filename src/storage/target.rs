//! What a `--ctrl` string names.

use std::{ffi::OsStr, path::PathBuf};

use crate::{Result, soft::EmuConfig, system::PciAddress, transport::PcieTransport};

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
        let (kind, keys) = text.split_once(':').unwrap_or((&text, ""));
        let config = || EmuConfig::parse(keys).map_err(|error| error.context(kind));
        Ok(match kind {
            "emu" => Self::Emu(config()?),
            "emu-gpu" => Self::EmuGpu(config()?),
            _ if PcieTransport::is_node(name.as_ref()) => Self::Node(name.into()),
            _ => Self::Path(name.into()),
        })
    }
}
