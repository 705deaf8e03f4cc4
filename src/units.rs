//! Numbers, sizes and times as people type and read them.

use std::{fmt, time::Duration};

use crate::{Result, error};

/// Parses `4096`, `0x1000`, `4_096`, `4e3`, `4K`, `4k`, `4KB`, `4KiB`,
/// `4Ki` or `1.5G`. Every suffix is a power of 1024, and a fraction with one is rounded to a byte.
pub fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let (radix, body) = match lower.strip_prefix("0x") {
        Some(body) => (16, body),
        None => (10, &*lower),
    };
    let is_numeric = |c: char| c.is_digit(radix) || c == '_' || radix == 10 && ".e+-".contains(c);
    let (number, suffix) = body.split_at(body.find(|c| !is_numeric(c)).unwrap_or(body.len()));
    let (number, suffix) = (number.replace('_', ""), suffix.trim_start());
    let power =
        ["", "k", "m", "g", "t", "p"].iter().position(|unit| match suffix.strip_prefix(unit) {
            Some("" | "b") => true,
            rest => matches!(rest, Some("i" | "ib")) && !unit.is_empty(),
        });
    let is_valid = |&power: &usize| match number.parse::<f64>() {
        _ if radix != 10 => !number.is_empty(),
        value => {
            !number.starts_with(['+', '-']) && value.is_ok_and(|it| power > 0 || it.floor() == it)
        }
    };
    let Some(power) = power.filter(is_valid) else {
        return Err(error!(
            Usage,
            "'{text}' is not a whole number such as 4096, 0x1000, 1e6, 4K or 1.5G"
        ));
    };
    let significant = number.trim_start_matches(['0', '.']).bytes().take_while(|&b| b != b'e');
    let value = match radix {
        10 if significant.filter(u8::is_ascii_digit).count() > 20 => None,
        10 => parse_size::Config::new()
            .with_default_factor(1 << (10 * power))
            .parse_size(format!("0{number}"))
            .ok(),
        _ => u64::from_str_radix(&number, radix)
            .ok()
            .and_then(|it| it.checked_mul(1 << (10 * power))),
    };
    value.ok_or_else(|| error!(Usage, "'{text}' does not fit in 64 bits"))
}

/// Parses `80us`, `5ms`, `2s`, `1.5m` or `1h`. A bare number is in seconds.
pub fn parse_time(text: &str) -> Result<Duration> {
    const LONGEST: f64 = 365.0 * 86400e9;
    let trimmed = text.trim();
    let end = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let unit = match trimmed[end..].trim_start() {
        "ns" => Some(1.0),
        "us" | "µs" => Some(1e3),
        "ms" => Some(1e6),
        "s" | "" => Some(1e9),
        "m" | "min" => Some(60e9),
        "h" => Some(3600e9),
        _ => None,
    };
    match (trimmed[..end].parse::<f64>(), unit) {
        (Ok(number), Some(unit)) if number * unit <= LONGEST => {
            Ok(Duration::from_nanos((number * unit).round() as u64))
        }
        (Ok(_), Some(_)) => Err(error!(Usage, "'{text}' is longer than a year")),
        _ => Err(error!(Usage, "'{text}' is not a time such as 80us, 5ms or 2s")),
    }
}

/// Displays a byte count in binary units: `512 B`, `4 KiB`, `1.50 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let scale = 1u64 << (10 * power);
        if self.0.is_multiple_of(scale) {
            write!(f, "{} {unit}", self.0 / scale)
        } else {
            write!(f, "{:.2} {unit}", self.0 as f64 / scale as f64)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_every_documented_form() {
        for text in [
            "4096",
            "0x1000",
            "04096",
            "4K",
            "4k",
            "4KiB",
            "4kb",
            " 4 KiB ",
            "4096B",
            "4_096",
            "4.096e3",
            "4Ki",
            "0x4K",
            "004K",
            ".00390625M",
            "40960E-1",
        ] {
            assert_eq!(parse_size(text).unwrap(), 4096, "{text}");
        }
        assert_eq!(parse_size("0").unwrap(), 0);
        assert_eq!(parse_size("1.5G").unwrap(), 3 << 29);
        assert_eq!(parse_size("0.1K").unwrap(), 102);
        assert_eq!(parse_size("18446744073709551615").unwrap(), u64::MAX);
        assert_eq!(parse_size("3T").unwrap(), 3 << 40);
    }

    #[test]
    fn bad_sizes_are_refused() {
        for text in [
            "",
            "-1",
            "4x",
            "K",
            "0x",
            "1.5",
            "1e",
            "1e-1",
            "1e99",
            "1 2",
            "1,5G",
            "inf",
            "_",
            "+1",
            "184467440737095516159",
            "4ib",
            "16384P",
            "18446744073709551616",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_take_every_documented_form() {
        assert_eq!(parse_time("80us").unwrap(), Duration::from_micros(80));
        assert_eq!(parse_time("0.5ms").unwrap(), Duration::from_micros(500));
        assert_eq!(parse_time("2").unwrap(), Duration::from_secs(2));
        for text in ["", "-1s", "s", "1e9", "nan", "5 parsecs", "99999999h"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn byte_counts_read_well() {
        let shown = [0, 512, 4096, 3 << 29, u64::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "512 B", "4 KiB", "1.50 GiB", "16.00 EiB"]);
    }
}
