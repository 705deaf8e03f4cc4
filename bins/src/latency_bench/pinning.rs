//! Which CPUs the queues' threads run on.

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use nvm_gpu::{Error, Result, error, internals::volume::Volume};

use crate::machine::topology;

/// A list of CPUs. An empty one pins nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(pub Vec<usize>);

impl Cpus {
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        if text == "none" {
            return Ok(Self::default());
        }
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last && last < CpuSet::count()).then_some(first..=last)
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        Ok(Self(
            ranges
                .ok_or("it must be a list of CPUs such as 0,2-5, or none")?
                .into_iter()
                .flatten()
                .collect(),
        ))
    }

    /// What was asked for, or else those of the drive's own CPUs that this process may use.
    pub fn choose(asked: Option<&Self>, drive: &Volume) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0));
        let may_use =
            |cpu: &usize| allowed.is_ok_and(|allowed| allowed.is_set(*cpu).unwrap_or(false));
        let Some(asked) = asked else {
            let near = drive.members()[0]
                .transport()
                .pci_address()
                .and_then(topology::local_cpus)
                .unwrap_or_default();
            // The first CPU of a node has the most housekeeping, so it is used last.
            return Ok(Self(near.into_iter().rev().filter(may_use).collect()));
        };
        match asked.0.iter().find(|cpu| !may_use(cpu)) {
            Some(cpu) => {
                Err(error!(Invalid, "CPU {cpu} does not exist, or this process may not use it"))
            }
            None => Ok(asked.clone()),
        }
    }

    /// Pins the calling thread, number `index` of `threads`: to a CPU of its own if there are enough,
    /// and otherwise to all of them.
    pub fn pin(&self, index: usize, threads: usize) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let (mut set, cpus) =
            (CpuSet::new(), if threads <= self.0.len() { &self.0[index..=index] } else { &self.0 });
        (cpus
            .iter()
            .try_for_each(|&cpu| set.set(cpu))
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)))
        .map_err(|cause| Error::os(format!("cannot pin a thread to CPUs {cpus:?}"), cause))
    }
}
