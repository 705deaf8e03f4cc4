//! Our own kernels, which are embedded as source and compiled when they are first used.

macro_rules! headers {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../include/", $name)))),*]
    };
}

/// The device headers, by the names that `#include` uses.
pub const HEADERS: &[(&str, &str)] = headers![
    "nvm/array.cuh",
    "nvm/array_layout.h",
    "nvm/device.cuh",
    "nvm/layout.h",
    "nvm/detail/bounce.cuh",
    "nvm/detail/bypass.cuh",
    "nvm/detail/bytes.cuh",
    "nvm/detail/cache.cuh",
    "nvm/detail/copy.cuh",
    "nvm/detail/line_io.cuh",
    "nvm/detail/replace.cuh",
    "nvm/detail/sets.cuh",
    "nvm/detail/span.cuh",
    "nvm/detail/extents.cuh",
    "nvm/detail/pin.cuh",
    "nvm/detail/passthrough.cuh",
    "nvm/detail/command.cuh",
    "nvm/detail/cuda.cuh",
    "nvm/detail/group.cuh",
    "nvm/detail/ordering.cuh",
    "nvm/detail/pattern.cuh",
    "nvm/detail/platform.cuh",
    "nvm/detail/publish.cuh",
    "nvm/detail/queue.cuh",
    "nvm/detail/reap.cuh",
    "nvm/detail/stripe.cuh",
    "nvm/detail/submit.cuh",
    "nvm/detail/views.cuh",
    "nvm/detail/wait.cuh",
];

/// A source file with one kernel. The `program!` macro makes one.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The name given to `NVM_KERNEL`.
    pub entry: &'static str,
    /// The source.
    pub source: &'static str,
    /// What it includes besides [`HEADERS`].
    pub headers: &'static [(&'static str, &'static str)],
}

/// Makes a [`Program`] from a kernel's name, and the directory, source and headers that define it.
/// For the CPU simulator to run it, a build script must also compile the source.
#[cfg_attr(feature = "internals", macro_export, doc(hidden))]
macro_rules! program {
    ($entry:ident, $directory:literal, $source:literal, [$($header:literal),*]) => {
        Program {
            entry: stringify!($entry),
            source: include_str!(concat!($directory, $source)),
            headers: &[$(($header, include_str!(concat!($directory, $header)))),*],
        }
    };
}

#[cfg(not(feature = "internals"))]
pub(crate) use program;
