//! Where two PCI functions are to each other, and the settings that peer-to-peer traffic depends on.

use std::{fmt, fs, iter::successors};

use super::{PciAddress, PciDevice};

/// Where traffic between two functions turns round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// In a switch, which is named by its upstream port.
    Switch(PciAddress),
    /// In the host bridge that both are under.
    HostBridge,
    /// Between two host bridges.
    BetweenHostBridges,
    /// Between two NUMA nodes.
    BetweenNodes(u32, u32),
}

impl Turn {
    /// Where it does so if no port redirects it.
    pub fn between(from: &PciDevice, to: &PciDevice) -> Self {
        let shared = from.chain().into_iter().zip(to.chain()).take_while(|(a, b)| a == b).last();
        match (shared, from.numa_node(), to.numa_node()) {
            (Some((port, _)), ..) => Self::Switch(port.address()),
            _ if from.host_bridge() == to.host_bridge() => Self::HostBridge,
            (_, Some(a), Some(b)) if a != b => Self::BetweenNodes(a, b),
            _ => Self::BetweenHostBridges,
        }
    }
}

impl fmt::Display for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Switch(port) => write!(f, "through the switch at {port}"),
            Self::HostBridge => f.write_str("through their host bridge"),
            Self::BetweenHostBridges => f.write_str("across two host bridges"),
            Self::BetweenNodes(from, to) => write!(f, "from NUMA node {from} to node {to}"),
        }
    }
}

/// A function's configuration space.
struct ConfigSpace(Vec<u8>);

impl ConfigSpace {
    const FIRST_EXTENDED: usize = 0x100;
    /// Ends a list of capabilities that loops.
    const MOST_CAPABILITIES: usize = 1024;

    /// `None` without CAP_SYS_ADMIN, when sysfs gives only the header.
    fn of(device: &PciDevice) -> Option<Self> {
        fs::read(device.file("config")).ok().filter(|it| it.len() >= Self::FIRST_EXTENDED).map(Self)
    }

    fn word(&self, at: usize) -> Option<u32> {
        Some(u32::from_le_bytes(*self.0.get(at..)?.first_chunk()?))
    }

    /// The offset of the capability whose header is `wanted` under `mask`.
    fn find(
        &self,
        first: usize,
        next: impl Fn(u32) -> u32,
        (wanted, mask): (u32, u32),
    ) -> Option<usize> {
        let next = |&at: &usize| Some(next(self.word(at)?) as usize);
        let list = successors(Some(first), next).take_while(|&at| at != 0);
        let is_wanted = |&at: &usize| self.word(at).is_some_and(|header| header & mask == wanted);
        list.take(Self::MOST_CAPABILITIES).find(is_wanted)
    }
}

impl PciDevice {
    /// Its Max Payload Size: the bytes of the largest packet that it sends or takes.
    pub fn max_payload(&self) -> Option<u32> {
        const CAPABILITIES_POINTER: usize = 0x34;
        const PCI_EXPRESS: u32 = 0x10;
        const DEVICE_CONTROL: usize = 8;
        let config = ConfigSpace::of(self)?;
        let first = (config.word(CAPABILITIES_POINTER)? & 0xfc) as usize;
        let express = config.find(first, |header| header >> 8 & 0xfc, (PCI_EXPRESS, 0xff))?;
        Some(128 << (config.word(express + DEVICE_CONTROL)? >> 5 & 7))
    }

    /// Whether this port's ACS sends peer traffic up to the root complex. `None` if its configuration
    /// space cannot be read.
    pub fn acs_redirects(&self) -> Option<bool> {
        const ACS: u32 = 0x000d;
        /// Request redirect, completion redirect and egress control.
        const REDIRECTS: u32 = 1 << 2 | 1 << 3 | 1 << 5;
        let config = ConfigSpace::of(self)?;
        let acs =
            config.find(ConfigSpace::FIRST_EXTENDED, |header| header >> 20 & 0xffc, (ACS, 0xffff));
        Some(acs.and_then(|at| config.word(at + 4)).is_some_and(|both| both >> 16 & REDIRECTS != 0))
    }
}
