//! What is known of a file set's contents at one moment.

/// Whether a change of the files from now on is sure to show in a later [`Version`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stability {
    /// Every change will show, so a GPU may keep a copy of the bytes.
    #[default]
    Stable,
    /// A store through another program's mapping may not show. Such a store reaches pinned pages, but
    /// not a copy.
    MissesStores,
    /// Another program may be writing now.
    Unstable,
}

/// How the bytes of one version differ from those of an earlier one, apart from our own writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Nothing says that they differ.
    Same,
    /// Someone has had the chance to write them.
    Possible,
    /// Someone has written them.
    Rewritten,
}

/// The answer to the one question that each call asks of its files. A drive that is no file, and a
/// block device, always have the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// How often the files were found written by ourselves.
    pub(super) own_writes: u64,
    /// How often someone else may have written them, or has.
    pub(super) changes: u64,
    /// How often someone else has written them.
    pub(super) rewrites: u64,
    /// Whether this version can be relied on until a later one differs.
    pub stability: Stability,
}

impl Version {
    /// What others have done to the files since `earlier`.
    pub fn since(&self, earlier: &Self) -> Change {
        if self.rewrites > earlier.rewrites {
            Change::Rewritten
        } else if self.changes > earlier.changes {
            Change::Possible
        } else {
            Change::Same
        }
    }

    /// The version of two sets together, as for the members of a stripe.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            own_writes: self.own_writes + other.own_writes,
            changes: self.changes + other.changes,
            rewrites: self.rewrites + other.rewrites,
            stability: self.stability.max(other.stability),
        }
    }
}
