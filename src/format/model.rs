//! The tensors of a model that has several files, checked against each other and its index.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::{
    AskLibrary, Contents,
    folder::{self, Files},
    read_header,
    source::Source,
};
use crate::{Result, error, wait};

/// A folder or an index.
pub struct Model {
    /// The index, and the file that it names for each tensor.
    index: Option<(PathBuf, BTreeMap<String, PathBuf>)>,
    files: BTreeSet<PathBuf>,
}

impl Model {
    /// Finds the files of the model at `path`, and reads no header of theirs.
    pub fn find(path: &Path, variant: Option<&str>) -> Result<Self> {
        Ok(match folder::files(path, variant)? {
            Files::Listed(files) => Self { index: None, files: files.into_iter().collect() },
            Files::Indexed(path, index) => {
                let files = BTreeSet::from_iter(index.values()).into_iter().cloned().collect();
                Self { index: Some((path, index)), files }
            }
        })
    }

    /// Reads every header, and returns the tensors and the file of each. Each tensor of a file counts, as in transformers, even if the index leaves it out.
    pub fn read(&self, ask: AskLibrary) -> Result<(Contents, BTreeMap<String, PathBuf>)> {
        let (mut all, mut owners) = (Contents::default(), BTreeMap::<String, PathBuf>::new());
        let named = |name: &str| self.index.as_ref().and_then(|(_, index)| index.get(name));
        for path in &self.files {
            wait::check_interrupt()?;
            let source = Source::file(path)?;
            let contents = read_header(&source)?.contents(&source, ask)?;
            for (name, tensor) in
                contents.iter().filter(|(name, _)| named(name).is_none_or(|it| it == path))
            {
                if let Some(other) = owners.insert(name.into(), path.into()) {
                    let (other, path) = (other.display(), path.display());
                    return Err(error!(Invalid, "both {other} and {path} have a tensor {name:?}")
                        .with_help(
                            "pass one file, an index or a variant; Table.concat joins such tensors",
                        ));
                }
                all.insert(name.into(), tensor.clone());
            }
            if let Some(metadata) = &contents.metadata {
                all.metadata.get_or_insert_default().extend(metadata.clone());
            }
        }
        if let Some((path, index)) = &self.index
            && let Some((name, file)) = index.iter().find(|(name, _)| !all.has(name))
        {
            let (file, path) = (file.display(), path.display());
            return Err(error!(Invalid, "{file} has no tensor {name:?}, though {path} says so")
                .with_help("they are of different saves; download them again"));
        }
        Ok((all, owners))
    }

    /// The file that has each tensor. With an index, it reads no header.
    pub fn files_by_tensor(self, ask: AskLibrary) -> Result<BTreeMap<String, PathBuf>> {
        match self.index {
            Some((_, index)) => Ok(index),
            None => Ok(self.read(ask)?.1),
        }
    }
}
