//! The language of `--queue`.

use nvm_gpu::internals::spec::PAGE;

use crate::flags;

/// A queue as it was asked for. What is `None` takes its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueSpec {
    pub id: u16,
    pub depth: Option<u16>,
    pub chunk_bytes: Option<u64>,
    /// Whether the submission queue is in GPU memory.
    pub on_gpu: bool,
}

impl QueueSpec {
    /// Parses `no=1,cmds=32,prps=1,location=local`. The last of a repeated key wins.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut spec = Self::default();
        for part in text.split(',').map(str::trim) {
            let (key, value) =
                part.split_once('=').ok_or(format!("'{part}' is not of the form key=value"))?;
            spec.set(key, value).map_err(|why| format!("{part}: {why}"))?;
        }
        if spec.id == 0 { Err("it needs the queue's id, as in no=1".into()) } else { Ok(spec) }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let size = |unit: u64| {
            flags::number::<u32>(value).map(|count| (count > 0).then_some(u64::from(count) * unit))
        };
        match (key, value) {
            ("no" | "id" | "number", _) => self.id = flags::positive(value)?,
            ("cmds" | "commands" | "depth" | "d" | "c", _) => {
                self.depth = Some(flags::number(value)?).filter(|&depth| depth > 0);
            }
            ("prps" | "pages" | "chunk" | "p", _) => self.chunk_bytes = size(PAGE)?,
            ("size", _) => self.chunk_bytes = size(1)?,
            ("location" | "loc" | "host" | "l" | "h", place) => {
                self.on_gpu = match place {
                    "local" | "host" | "ram" => false,
                    "gpu" => true,
                    "remote" | "target" => flags::smartio(place)?,
                    _ if place.starts_with(|c: char| c.is_ascii_digit()) => flags::smartio(place)?,
                    _ => return Err("it must be local or gpu".into()),
                };
            }
            _ => return Err("the keys are no, cmds, prps, size and location".into()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_agree_and_the_last_value_wins() {
        let expected = QueueSpec { id: 16, depth: Some(32), chunk_bytes: Some(8192), on_gpu: true };
        for text in [
            "no=16,cmds=32,prps=2,location=gpu",
            "l=ram,h=gpu,p=2,c=1,d=0x20,id=020",
            "number=16,commands=32,size=8K,loc=gpu",
        ] {
            assert_eq!(QueueSpec::parse(text), Ok(expected));
        }
        assert_eq!(
            QueueSpec::parse("no=1,depth=0,chunk=0"),
            Ok(QueueSpec { id: 1, ..QueueSpec::default() })
        );
    }

    #[test]
    fn mistakes_are_named() {
        let cases = [
            ("", "key=value"),
            ("cmds=1", "needs the queue's id"),
            ("no=0", "at least 1"),
            ("no=65536", "too large"),
            ("no=1=2", "not a whole number"),
            ("NO=1", "the keys are"),
            ("no=1,location=remote", "SmartIO"),
            ("no=1,location=0x40c00:0", "SmartIO"),
            ("no=1,location=moon", "local or gpu"),
        ];
        for (text, expected) in cases {
            assert!(QueueSpec::parse(text).unwrap_err().contains(expected), "{text}");
        }
    }
}
