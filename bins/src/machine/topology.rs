//! The PCIe tree: links, and the route between two functions.

use std::fmt;

use nvm_gpu::internals::system::{Machine, PciAddress, PciDevice, Turn};

/// The speed and width of a link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// Gigatransfers a second on each lane.
    pub speed: f64,
    /// The number of lanes.
    pub width: u32,
}

impl Link {
    /// What it carries in one direction after line coding. Packet headers take a part of that.
    pub fn bytes_per_second(&self) -> u64 {
        let coding = match self.speed {
            ..8.0 => 8.0 / 10.0,
            ..64.0 => 128.0 / 130.0,
            _ => 242.0 / 256.0,
        };
        (self.speed * 1e9 * coding * f64::from(self.width) / 8.0) as u64
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.speed, self.width)
    }
}

fn link_from(device: &PciDevice, speed: &str, width: &str) -> Option<Link> {
    let speed: f64 = device.attribute(speed)?.split(' ').next()?.parse().ok()?;
    let width = device.attribute(width)?.parse().ok().filter(|width| (1..=32).contains(width))?;
    (speed > 0.0).then_some(Link { speed, width })
}

/// Its link as it runs now.
pub fn link(device: &PciDevice) -> Option<Link> {
    link_from(device, "current_link_speed", "current_link_width")
}

/// The best link that it supports.
pub fn best_link(device: &PciDevice) -> Option<Link> {
    link_from(device, "max_link_speed", "max_link_width")
}

/// The slowest link between it and the CPU.
pub fn narrowest_link(device: &PciDevice) -> Option<Link> {
    narrowest(&device.chain())
}

/// Both ends of each link are in `devices`. An idle GPU lowers its link's speed, so this takes the
/// most that each end supports, at the width in use.
fn narrowest(devices: &[PciDevice]) -> Option<Link> {
    let links =
        devices.iter().filter_map(|it| link_from(it, "max_link_speed", "current_link_width"));
    links.min_by_key(Link::bytes_per_second)
}

/// The way from one function to another.
#[derive(Clone, Debug)]
pub struct Route {
    /// Where it turns round.
    pub turn: Turn,
    /// The ports on it, from the first function to the second.
    pub ports: Vec<PciDevice>,
    /// Its slowest link.
    pub narrowest: Option<Link>,
}

impl Route {
    /// The route that packets take if no port redirects them.
    pub fn between(from: &PciDevice, to: &PciDevice) -> Self {
        let (mut up, down) = (from.chain(), to.chain());
        let shared = up.iter().zip(&down).take_while(|(a, b)| a == b).count();
        let mut ports: Vec<_> = up.drain(shared..).rev().collect();
        ports.extend_from_slice(&down[shared..]);
        let narrowest = narrowest(&ports);
        ports.retain(|port| port != from && port != to);
        Self { turn: Turn::between(from, to), ports, narrowest }
    }
}

/// The most bytes a second that can pass between the function at `address` and the CPU, in one
/// direction. `None` where sysfs does not say, and in a virtual machine, whose links are made up.
pub fn link_ceiling(address: PciAddress) -> Option<u64> {
    let machine = Some(Machine::this()).filter(|machine| !machine.is_virtual())?;
    Some(narrowest_link(&machine.device(address)?)?.bytes_per_second())
}

/// The CPUs of the NUMA node that the function at `address` is attached to.
pub fn local_cpus(address: PciAddress) -> Option<Vec<usize>> {
    Machine::this().device(address)?.local_cpus()
}
