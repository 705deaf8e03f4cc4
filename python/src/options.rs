//! How a drive is opened.

use std::time::Duration;

use nvm_gpu::{OpenOptions, PageCache};
use pyo3::prelude::*;

use crate::call::{self, exception, usage};

/// The options of `nvm_gpu.open`.
#[pyclass(frozen, module = "nvm_gpu._native")]
pub struct Options(pub OpenOptions);

#[pymethods]
impl Options {
    #[new]
    #[allow(clippy::too_many_arguments, reason = "they are the keywords of `nvm_gpu.open`")]
    fn new(
        writable: bool,
        namespace: u32,
        timeout: f64,
        threads: Option<usize>,
        direct: Option<bool>,
        page_cache: &str,
        pin: Option<u64>,
        in_flight: Option<u32>,
    ) -> PyResult<Self> {
        // What is no duration becomes zero, which is refused with the range that is allowed.
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or_default();
        let page_cache = match page_cache {
            "auto" => PageCache::Auto,
            "fill" => PageCache::Fill,
            "bypass" => PageCache::Bypass,
            other => {
                let text = format!("page_cache must be 'auto', 'fill' or 'bypass', not '{other}'");
                return Err(exception(usage(text)));
            }
        };
        let mut options = OpenOptions::new();
        options.write(writable).namespace(namespace).timeout(timeout).page_cache(page_cache);
        if let Some(threads) = threads {
            options.threads(threads);
        }
        if let Some(direct) = direct {
            options.path(call::path(direct));
        }
        if let Some(bytes) = pin {
            options.pin(bytes);
        }
        if let Some(commands) = in_flight {
            options.in_flight(commands);
        }
        Ok(Self(options))
    }
}
