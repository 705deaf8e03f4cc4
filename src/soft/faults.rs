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
pub(super) enum Fate {
    Normal,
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

    pub(super) fn fate(&self, number: u64) -> Fate {
        let fates = [
            (self.vanish, Fate::Vanish),
            (self.fatal, Fate::Fatal),
            (self.drop, Fate::Drop),
            (self.stray, Fate::Stray),
            (self.late, Fate::Late),
            (self.lose, Fate::Lose),
        ];
        fates.into_iter().find(|(at, _)| *at == Some(number)).map_or(Fate::Normal, |(_, fate)| fate)
    }
}
