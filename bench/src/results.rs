//! What a run of the benchmark found, as it is stored in JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cpu::Cost;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    PerSecond(f64),
    BytesPerSecond(f64),
    Seconds(f64),
    Bytes(f64),
    Registers(f64),
}

impl Quantity {
    pub fn value(self) -> f64 {
        use Quantity::*;
        let (PerSecond(value)
        | BytesPerSecond(value)
        | Seconds(value)
        | Bytes(value)
        | Registers(value)) = self;
        value
    }
}

/// With three significant digits, or all of a longer whole number.
pub fn rounded(value: f64) -> String {
    let decimals = if value > 0.0 { 2 - value.log10().floor() as i32 } else { 0 };
    format!("{value:.*}", decimals.max(0) as usize)
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scale, unit) = match *self {
            Self::PerSecond(..1e6) => (1e3, "k/s"),
            Self::PerSecond(_) => (1e6, "M/s"),
            Self::BytesPerSecond(_) => (1e9, "GB/s"),
            Self::Seconds(..1e-3) => (1e-6, "µs"),
            Self::Seconds(_) => (1e-3, "ms"),
            Self::Bytes(_) => (f64::from(1 << 20), "MiB"),
            Self::Registers(count) => return write!(f, "{count}"),
        };
        write!(f, "{} {unit}", rounded(self.value() / scale))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Baseline {
    pub name: String,
    pub value: Quantity,
    pub cores: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub what: String,
    pub ours: Quantity,
    /// The CPU cores that were busy, where a CPU takes part.
    pub cores: Option<f64>,
    pub baselines: Vec<Baseline>,
}

impl Row {
    pub fn new(what: impl Into<String>, ours: Quantity) -> Self {
        Self { what: what.into(), ours, cores: None, baselines: Vec::new() }
    }

    /// A row whose rates are all in `unit`, each with its cores.
    pub fn of_costs(
        what: &str,
        unit: fn(f64) -> Quantity,
        ours: Cost,
        others: &[(&str, Cost)],
    ) -> Self {
        let baseline = |&(name, Cost { rate, cores }): &(&str, Cost)| Baseline {
            name: name.into(),
            value: unit(rate),
            cores: Some(cores),
        };
        Self {
            what: what.into(),
            ours: unit(ours.rate),
            cores: Some(ours.cores),
            baselines: others.iter().map(baseline).collect(),
        }
    }

    #[must_use]
    pub fn beside(mut self, name: &str, value: Quantity) -> Self {
        self.baselines.push(Baseline { name: name.into(), value, cores: None });
        self
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plot {
    /// The stem of its file's name.
    pub name: String,
    pub title: String,
    pub x: String,
    /// Each has a label, and commands a second at each x.
    pub lines: Vec<(String, Vec<(u32, f64)>)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Results {
    pub machine: String,
    /// Measured on `emu-gpu`.
    pub queue: Vec<Row>,
    /// Measured on a file.
    pub file: Vec<Row>,
    /// Measured on `nvm::Array`. Each row names its drive.
    pub array: Vec<Row>,
    pub plots: Vec<Plot>,
}
