//! Log events. They go to the program's `tracing` subscriber, or to stderr if `NVM_LOG` is set.

use std::{env, io, sync::LazyLock};

use tracing::{Dispatch, Level, dispatcher};
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, registry};

static STDERR: LazyLock<Option<Dispatch>> = LazyLock::new(|| {
    let text = env::var("NVM_LOG").ok().filter(|text| !text.is_empty())?;
    let filter = text.parse::<Targets>().ok().filter(|filter| {
        // A misspelt level parses as the name of a module.
        filter.iter().all(|(module, _)| module.starts_with("nvm_gpu"))
    });
    let is_valid = filter.is_some();
    let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    let stderr = Dispatch::new(registry().with(fmt::layer().with_writer(io::stderr)).with(filter));
    if !is_valid {
        dispatcher::with_default(&stderr, || {
            tracing::warn!("NVM_LOG={text:?} is not off, warn, info or debug; using info");
        });
    }
    Some(stderr)
});

/// Runs `emit` under the subscriber that `NVM_LOG` asks for. It is never made the global one, which
/// is the program's to set.
pub fn with_subscriber(emit: impl FnOnce()) {
    match &*STDERR {
        Some(stderr) => dispatcher::with_default(stderr, emit),
        None => emit(),
    }
}

/// Logs a formatted message at a level such as `INFO`.
macro_rules! log {
    ($level:ident, $($format:tt)+) => {
        $crate::log::with_subscriber(|| tracing::event!(tracing::Level::$level, $($format)+))
    };
}
pub(crate) use log;
