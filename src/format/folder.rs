//! Which files of a folder are its model, by the names that Hugging Face's libraries and llama.cpp give them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;

use super::{foreign, has_header, source::Source};
use crate::{Error, Result, error};

/// That of safetensors' header, which says more of each tensor.
const LONGEST_INDEX: u64 = 100_000_000;
/// What transformers, diffusers and PEFT call their weights, with the most wanted first.
const STEMS: [&str; 4] = ["model", "diffusion_pytorch_model", "adapter_model", "pytorch_model"];
const OTHER_WEIGHTS: [&str; 9] =
    [".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".onnx", ".npy", ".npz"];

/// The files of a model.
pub enum Files {
    /// The index at this path, with the file that it names for each tensor.
    Indexed(PathBuf, BTreeMap<String, PathBuf>),
    Listed(Vec<PathBuf>),
}

/// A name such as `model-00002-of-00005.safetensors`.
struct Numbered<'a> {
    before: &'a str,
    number: &'a str,
    count: u32,
    after: &'a str,
}

impl<'a> Numbered<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let before = start.trim_end_matches(|it: char| it.is_ascii_digit());
        let count = end.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()?;
        let number = &start[before.len()..];
        (!number.is_empty()).then_some(Self { before, number, count, after: end })
    }

    /// The name of the set's shard `number`.
    fn sibling(&self, number: u32) -> String {
        format!("{}{number:0width$}-of-{}", self.before, self.after, width = self.number.len())
    }

    fn is_first(&self) -> bool {
        self.number.parse() == Ok(1)
    }
}

/// An error if a numbered set among `names` lacks a shard.
fn check_numbers(folder: &Path, names: &[&str]) -> Result<()> {
    let mut sets = BTreeMap::<_, (Numbered, BTreeSet<u32>)>::new();
    for shard in names.iter().filter_map(|name| Numbered::parse(name)) {
        let number = shard.number.parse::<u32>().ok();
        sets.entry((shard.before, shard.after))
            .or_insert((shard, BTreeSet::new()))
            .1
            .extend(number);
    }
    for (shard, numbers) in sets.values() {
        // A few writers count from 0.
        let first = u32::from(!numbers.contains(&0));
        if let Some(lacking) =
            (first..=u32::MAX).take(shard.count as usize).find(|it| !numbers.contains(it))
        {
            let (folder, found, count) = (folder.display(), numbers.len(), shard.count);
            return Err(error!(
                Invalid,
                "{folder} has {found} of {count} shards, and lacks {}",
                shard.sibling(lacking)
            )
            .with_help("download the rest; or pass one file, to load just that"));
        }
    }
    Ok(())
}

/// The first part of a split GGUF model stands for all of them.
fn split_gguf(path: &Path) -> Option<Numbered<'_>> {
    let name = path.file_name()?.to_str()?;
    Numbered::parse(name)
        .filter(|part| name.ends_with(".gguf") && part.is_first() && part.count > 1)
}

/// Whether `path` names a folder, an index or a split model, and so not just the bytes of tensors.
pub fn is_model(path: &Path) -> bool {
    let text = path.to_string_lossy();
    if matches!(text.split(':').next(), Some("emu" | "stripe")) {
        return false;
    }
    if text.to_ascii_lowercase().ends_with(".json") && path.is_file() {
        return !Source::file(path).and_then(|source| has_header(&source)).unwrap_or(false);
    }
    path.is_dir() || split_gguf(path).is_some()
}

fn read_index(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }

    let (source, name) = (Source::file(path)?, path.display());
    if source.size > LONGEST_INDEX {
        return Err(error!(
            Invalid,
            "{name} has {} bytes, too many for a model's index", source.size
        ));
    }
    let bytes = source.some(0, source.size)?;
    if let Some(foreign) = foreign::by_start(&bytes[..bytes.len().min(512)]) {
        foreign.library(path)?;
    }
    let Index { weight_map } =
        serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|cause| {
            if !cause.is_data() {
                return error!(Invalid, "{name} is not valid JSON: {cause}");
            }
            error!(
                Invalid,
                "{name} is no model's index: it lacks a weight_map from tensors to files"
            )
            .with_help("pass the model's folder, or its *.safetensors.index.json")
        })?;
    let folder = path.parent().unwrap_or(path);
    let locate = |(tensor, file): (String, PathBuf)| {
        if file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Ok((tensor, folder.join(file)));
        }
        Err(error!(Invalid, "{name} names {file:?}, which is outside its folder"))
    };
    weight_map.into_iter().map(locate).collect()
}

fn indexed(path: PathBuf) -> Result<Files> {
    read_index(&path).map(|files| Files::Indexed(path, files))
}

struct Folder<'a> {
    path: &'a Path,
    names: BTreeSet<String>,
    /// As `fp16` in `model.fp16.safetensors`.
    variant: Option<&'a str>,
}

impl Folder<'_> {
    fn ending_with(&self, suffix: &str) -> Vec<&str> {
        self.names.iter().map(String::as_str).filter(|name| name.ends_with(suffix)).collect()
    }

    fn listed(&self, names: &[&str]) -> Result<Files> {
        check_numbers(self.path, names)?;
        Ok(Files::Listed(names.iter().map(|name| self.path.join(name)).collect()))
    }

    fn infix(&self) -> String {
        self.variant.map_or(String::new(), |variant| format!(".{variant}"))
    }

    /// The weights with a usual name, and this `extension`.
    fn usual(&self, extension: &str) -> Option<Result<Files>> {
        STEMS.iter().find_map(|stem| {
            let existing = |name: String| self.names.contains(&name).then(|| self.path.join(name));
            let single = existing(format!("{stem}{}.{extension}", self.infix()));
            let index =
                existing(format!("{stem}.{extension}.index{}.json", self.infix())).map(indexed);
            match (single, index) {
                // An index that does not name the single file is left over from an earlier save.
                (Some(single), Some(Ok(Files::Indexed(path, files))))
                    if files.values().any(|it| *it == single) =>
                {
                    Some(Ok(Files::Indexed(path, files)))
                }
                (Some(single), _) => Some(Ok(Files::Listed(vec![single]))),
                (None, index) => index,
            }
        })
    }

    /// Safetensors files of any names.
    fn unusual(&self) -> Option<Result<Files>> {
        match self.ending_with(&format!(".safetensors.index{}.json", self.infix()))[..] {
            [] => {}
            [index] => return Some(indexed(self.path.join(index))),
            ref several => {
                let (folder, several) = (self.path.display(), several.join(", "));
                return Some(Err(error!(Invalid, "{folder} has several indexes: {several}")
                    .with_help("pass one")));
            }
        }
        let mut names = self.ending_with(".safetensors");
        if self.variant.is_some() {
            names.retain(|name| [".", "-"].iter().any(|end| name.contains(&(self.infix() + end))));
        } else {
            // A variant has a further dot in its name.
            let is_usual = |name: &str| STEMS.iter().any(|stem| name.starts_with(stem));
            let is_plain = |name: &str| name.matches('.').count() == 1;
            if names
                .iter()
                .any(|name| is_usual(name) && is_plain(name) && Numbered::parse(name).is_some())
            {
                names.retain(|name| is_plain(name) || !is_usual(name));
            }
        }
        (!names.is_empty()).then(|| self.listed(&names))
    }

    /// One GGUF model. Several are mostly the same one, quantised in other ways.
    fn gguf(&self) -> Option<Result<Files>> {
        let names = self.ending_with(".gguf");
        let models = BTreeSet::from_iter(
            names.iter().map(|name| Numbered::parse(name).map_or(*name, |it| it.before)),
        );
        (models.len() == 1 && self.variant.is_none()).then(|| self.listed(&names))
    }

    fn has_no_model(&self) -> Error {
        let path = self.path.display();
        if let Some(variant) = self.variant {
            return error!(Invalid, "{path} has no weights of the variant {variant:?}");
        }
        let is_candidate = |name: &&String| {
            OTHER_WEIGHTS.iter().any(|suffix| name.ends_with(suffix))
                || self.path.join(name).is_dir()
        };
        let others =
            Vec::from_iter(self.names.iter().filter(is_candidate).take(5).cloned()).join(", ");
        if others.is_empty() {
            return error!(Invalid, "{path} is a directory with no safetensors file");
        }
        error!(Invalid, "{path} is a directory with no safetensors file, but with {others}")
            .with_help("pass one of those, or give Table.concat a list")
    }
}

/// The files of the model at `path`, for which `is_model` holds.
pub fn files(path: &Path, variant: Option<&str>) -> Result<Files> {
    let first_part = split_gguf(path).filter(|_| !path.is_dir());
    if !path.is_dir() && first_part.is_none() {
        return indexed(path.into());
    }
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let path = if first_part.is_some() { parent } else { path };
    let failed = |cause| Error::os(format!("cannot list {}", path.display()), cause);
    let mut folder = Folder { path, names: BTreeSet::new(), variant };
    for entry in fs::read_dir(path).map_err(failed)? {
        let name = entry.map_err(failed)?.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') {
            folder.names.insert(name);
        }
    }
    if let Some(first) = first_part {
        let mut names = folder.ending_with(&format!("-of-{}", first.after));
        names.retain(|name| Numbered::parse(name).is_some_and(|it| it.before == first.before));
        let first = first.sibling(1);
        return folder.listed(&if names.is_empty() { vec![first.as_str()] } else { names });
    }
    let found = folder.usual("safetensors").or_else(|| folder.unusual());
    let found = found.or_else(|| folder.usual("bin")).or_else(|| folder.gguf());
    found.unwrap_or_else(|| Err(folder.has_no_model()))
}
