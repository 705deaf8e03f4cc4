//! Flag values that the tools share.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nvm_gpu::{
    Result, error,
    internals::{
        cuda::{self, Device},
        units,
        volume::{Manifest, Target, Volume},
    },
};
use nvm_gpu_sim::Simulator;

use crate::progress::Progress;

type Parsed<T> = std::result::Result<T, String>;

/// A number or size of at least zero. Digits after a zero are octal, as libnvm has it.
pub fn number<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    let digits = text.trim();
    let value = if digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        u64::from_str_radix(digits, 8)
            .map_err(|cause| format!("a number that starts with 0 is octal: {cause}"))?
    } else {
        units::parse_size(text).map_err(|error| error.message().to_owned())?
    };
    T::try_from(value).map_err(|_| format!("{value} is too large"))
}

/// A number or size of at least one.
pub fn positive<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    if number::<u64>(text)? == 0 { Err("it must be at least 1".into()) } else { number(text) }
}

pub fn time_or_zero(text: &str) -> Parsed<Duration> {
    units::parse_time(text).map_err(|error| error.message().to_owned())
}

/// A time that is not zero.
pub fn time(text: &str) -> Parsed<Duration> {
    let time = time_or_zero(text)?;
    if time.is_zero() { Err("it must be longer than zero".into()) } else { Ok(time) }
}

/// Every word that libnvm takes for a truth value.
pub fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "y" | "on" | "enable" | "enabled" => Ok(true),
        "false" | "0" | "no" | "n" | "off" | "disable" | "disabled" => Ok(false),
        _ => Err("it must be true or false".into()),
    }
}

/// For the queue locations that only libnvm's SmartIO build has.
pub fn smartio(_: &str) -> Parsed<bool> {
    Err("it is for Dolphin SmartIO fabrics, which nvm-gpu does not drive; to reach a remote drive, \
         connect it with NVMe over Fabrics and pass its block device to --ctrl"
        .into())
}

/// The values of `--ctrl`: one drive, or a stripe's.
pub fn drives(names: &[OsString]) -> Result<Target> {
    if names.is_empty() { Target::parse("emu".as_ref()) } else { Target::parse_all(names) }
}

/// The files behind `--ctrl`, which no output may replace.
pub fn drive_paths(names: &[OsString]) -> Vec<PathBuf> {
    let behind = |target: &Target| match target {
        Target::Manifest(path) => {
            let members = Manifest::load(path).map(|manifest| manifest.paths());
            [vec![path.clone()], members.unwrap_or_default()].concat()
        }
        _ => Vec::new(),
    };
    names.iter().map(PathBuf::from).chain(drives(names).iter().flat_map(behind)).collect()
}

/// The one file or block device behind a drive that is no stripe.
pub fn only_file(drive: &Volume) -> Option<&Path> {
    drive.files().next().filter(|_| drive.is_identity()).map(|file| file.path())
}

/// The value of `--gpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpu {
    Cuda(u32),
    Simulator,
}

impl Gpu {
    pub fn parse(text: &str) -> Parsed<Self> {
        if text == "cpu" {
            return Ok(Self::Simulator);
        }
        number(text).map(Self::Cuda).map_err(|_| "it must be a GPU's index, or cpu".into())
    }

    /// Opens what was asked for, or else GPU 0. The CPU simulator is chosen unasked only when there is
    /// no GPU and `may_fall_back`; then this also returns why.
    pub fn open(
        asked: Option<Self>,
        may_fall_back: bool,
    ) -> Result<(Arc<dyn Device>, Option<String>)> {
        let index = match asked {
            Some(Self::Simulator) => return Ok((Simulator::open(), None)),
            Some(Self::Cuda(index)) => index,
            None => 0,
        };
        let _starting = Progress::new("starting CUDA", None, None);
        let why = match cuda::count() {
            Ok(0) => "CUDA finds none".into(),
            Ok(_) => return Ok((nvm_gpu_sim::open_gpu(index)?, None)),
            Err(error) => error.message().to_owned(),
        };
        if asked.is_none() && may_fall_back {
            return Ok((Simulator::open(), Some(format!("there is no GPU: {why}"))));
        }
        Err(error!(Unsupported, "there is no GPU {index}: {why}")
            .with_help("--gpu=cpu runs the same code on CPU threads, for testing"))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_leading_zero_makes_digits_octal() {
        assert_eq!(["010", "0", "010K"].map(super::number::<u64>), [Ok(8), Ok(0), Ok(10240)]);
        assert!(super::number::<u64>("09").unwrap_err().contains("octal"));
    }
}
