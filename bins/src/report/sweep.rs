//! `--sweep`: the same run for each value of one setting.

use std::fmt;

use crate::flags;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Size,
    Depth,
    Queues,
    Threads,
}

const AXES: [(Axis, &str, &str); 4] = [
    (Axis::Size, "size", "4K..128K"),
    (Axis::Depth, "depth", "1..128"),
    (Axis::Queues, "queues", "1..8"),
    (Axis::Threads, "threads", "1..32"),
];

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(AXES[*self as usize].1)
    }
}

/// One run of a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    pub axis: Axis,
    pub value: u32,
}

impl Point {
    /// Its value as a flag takes it: `512`, `64K`.
    pub(super) fn short_value(self) -> String {
        let unit =
            [(20, "M"), (10, "K")].into_iter().find(|unit| self.value.trailing_zeros() >= unit.0);
        let (shift, suffix) = unit.unwrap_or((0, ""));
        format!("{}{suffix}", self.value >> shift)
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.axis, self.short_value())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sweep(pub Vec<Point>);

impl Sweep {
    /// Parses `depth=1,4,32`, `size=512..64K` (doubling), or a name alone for its usual range.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, values) =
            text.split_once('=').map_or((text, None), |(name, values)| (name, Some(values)));
        let (axis, _, usual) = AXES.into_iter().find(|axis| axis.1 == name).ok_or(
            "it must be size, depth, queues or threads, with values as in depth=1,4,32 or size=512..64K",
        )?;
        let mut points = Vec::new();
        for item in values.unwrap_or(usual).split(',') {
            let (first, last) = item.split_once("..").unwrap_or((item, item));
            let (first, last) = (flags::positive::<u32>(first)?, flags::positive::<u32>(last)?);
            if first > last {
                return Err(format!("{item} goes backwards"));
            }
            let doubling = std::iter::successors(Some(first), |value| value.checked_mul(2));
            points.extend(
                doubling
                    .take_while(|&value| value < last)
                    .chain([last])
                    .map(|value| Point { axis, value }),
            );
        }
        Ok(Self(points))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_double_and_keep_their_end() {
        let values = |text| {
            Sweep::parse(text)
                .map(|sweep| sweep.0.iter().map(|point| point.value).collect::<Vec<_>>())
        };
        assert_eq!(values("depth=1..6,63").unwrap(), [1, 2, 4, 6, 63]);
        assert_eq!(values("queues").unwrap(), [1, 2, 4, 8]);
        assert_eq!(values("size=3G..0xffffffff").unwrap(), [3 << 30, u32::MAX]);
        for text in ["colour", "depth=", "depth=0", "depth=8..1", "size=1,,2", "size=8G"] {
            assert!(values(text).is_err(), "{text}");
        }
    }
}
