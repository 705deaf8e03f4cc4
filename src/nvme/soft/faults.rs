//! Faults that `emu` and `emu-gpu` inject.

use std::time::Duration;

/// The fault keys. A command's number counts I/O commands from 1, over all queues.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    /// Reads and writes of this block fail.
    pub error_block: Option<u64>,
    /// Reads of this block succeed with a bit flipped.
    pub corrupt_block: Option<u64>,
    /// This command never completes.
    pub drop: Option<u64>,
    /// This command completes `lateness` late.
    pub late: Option<u64>,
    /// See `late`.
    pub lateness: Duration,
    /// This command completes under an id that is not in use.
    pub stray: Option<u64>,
    /// At this command the controller reports a fatal status.
    pub fatal: Option<u64>,
    /// At this command the controller leaves the bus.
    pub vanish: Option<u64>,
    /// This command succeeds and moves no data.
    pub lose: Option<u64>,
    /// Data for a peer's memory lands only when the next command is fetched.
    pub lazy_data: bool,
}

/// What happens to one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    None,
    Drop,
    Late,
    Stray,
    Fatal,
    Vanish,
    Lose,
}

impl Faults {
    /// Whether anything goes wrong.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }

    pub(super) fn at(&self, number: u64) -> Fault {
        let faults = [
            (self.vanish, Fault::Vanish),
            (self.fatal, Fault::Fatal),
            (self.drop, Fault::Drop),
            (self.stray, Fault::Stray),
            (self.late, Fault::Late),
            (self.lose, Fault::Lose),
        ];
        faults
            .into_iter()
            .find(|(at, _)| *at == Some(number))
            .map_or(Fault::None, |(_, fault)| fault)
    }
}
