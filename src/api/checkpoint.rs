//! Files with headers: listing their tensors, loading them, opening them as tables, and saving them.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use cudarc::driver::{CudaStream, DevicePtrMut};

use super::{Drive, Item, OpenOptions, Table, TableOptions};
use crate::{
    Result,
    engine::{
        load::Strided,
        memory::{Gpu, Input, Output},
        save::NewFile,
    },
    error,
    file::{FilePart, OpenFile, Version},
    format::{self, AskLibrary, Contents, Found, Model, NewTensor, Source, TensorInfo},
};

/// The tensors of a safetensors, `.npy`, `.npz` or `.fbin` file, or of a model's folder or index.
///
/// It holds its files open, so a save by rename does not disturb it.
///
/// ```
/// use nvm_gpu::{Checkpoint, NewTensor};
///
/// # let directory = tempfile::tempdir()?;
/// let path = directory.path().join("model.safetensors");
/// let weight = NewTensor { name: "weight", dtype: "uint8".parse()?, shape: &[3, 2] };
/// Checkpoint::save(&path, &[(weight, &[1, 2, 3, 4, 5, 6])], None)?;
///
/// let (checkpoint, mut all, mut row) = (Checkpoint::open(directory.path())?, [0u8; 6], [0u8; 2]);
/// assert_eq!(checkpoint.tensor("weight")?.shape, [3, 2]);
/// checkpoint.load_host("weight", &mut all)?;
/// checkpoint.table("weight")?.gather_host(&[2], &mut row)?;
/// assert_eq!((all[5], row), (6, [5, 6]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Checkpoint {
    path: PathBuf,
    contents: Arc<Contents>,
    drive: Drive,
    /// Where each file starts on the drive, if that joins several.
    starts: HashMap<Arc<Path>, u64>,
    /// That of the files before their headers were read, or checked.
    version: Version,
}

fn refuse_libraries(library: format::Library, source: &Source) -> Result<Contents> {
    Err(library.refusal(&source.path))
}

impl Drive {
    /// Its bytes, for a header's parser. Only a regular file ends where its contents do.
    #[doc(hidden)]
    pub fn as_source(&self) -> Result<Source<'_>> {
        let open = self.shared.get()?;
        let storage = open.storage();
        let file = storage.only_file_set().and_then(|files| files.only_file());
        let is_file = file.is_some_and(|file| !OpenFile::is_device(file));
        let source =
            Source::new(storage.name().as_ref(), self.size(), |data, at| self.read_at(data, at));
        Ok(if is_file { source } else { source.image_at(0) })
    }

    /// Reads the header at its start.
    #[doc(hidden)]
    pub fn header(&self) -> Result<Found> {
        let (open, source) = (self.shared.get()?, self.as_source()?);
        // Only the version of a regular file tells of writes, and then not always of our own.
        if !source.is_whole || open.storage().is_writable() {
            return format::read_header(&source);
        }
        open.parsed_header.at(self.version()?, || format::read_header(&source))
    }
}

impl OpenOptions {
    /// Opens a checkpoint. Of a folder it takes this `variant`, as `fp16` in `model.fp16.safetensors`.
    ///
    /// A model that lacks a shard, or is at odds with its index, is refused.
    pub fn checkpoint(&self, path: impl AsRef<Path>, variant: Option<&str>) -> Result<Checkpoint> {
        self.checkpoint_asking(path.as_ref(), variant, &refuse_libraries)
    }

    /// Opens a checkpoint whose files may be of formats that `ask` describes.
    #[doc(hidden)]
    pub fn checkpoint_asking(
        &self,
        path: &Path,
        variant: Option<&str>,
        ask: AskLibrary,
    ) -> Result<Checkpoint> {
        if variant.is_some() && !path.is_dir() {
            return Err(error!(
                Usage,
                "a variant chooses among a folder's files, and {} is no folder",
                path.display()
            ));
        }
        if !format::is_model(path) {
            return Checkpoint::on_asking(&self.open(path)?, ask);
        }
        let contents = Model::find(path, variant)?.read(ask)?.0;
        // All of a file up to its last tensor, with each header that it has.
        let mut parts = Vec::<(&TensorInfo, u64)>::new();
        for tensor in contents.iter().filter_map(|(_, tensor)| tensor.as_ref().ok()) {
            match parts.last_mut() {
                Some((first, end))
                    if (&first.file, &first.header) == (&tensor.file, &tensor.header) =>
                {
                    *end = tensor.end().max(*end)
                }
                _ => parts.push((tensor, tensor.end())),
            }
        }
        let part = |&(first, end): &(&TensorInfo, u64)| {
            FilePart::new(&*first.file, 0..end).described_by((*first.header).clone())
        };
        let (drive, starts) = self.join(&Vec::from_iter(parts.iter().map(part)))?;
        let starts = parts.iter().map(|(first, _)| first.file.clone()).zip(starts).collect();
        Ok(Checkpoint {
            path: path.into(),
            version: drive.version()?,
            contents: Arc::new(contents),
            drive,
            starts,
        })
    }
}

impl Checkpoint {
    /// [`OpenOptions::checkpoint`] with the usual options.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        OpenOptions::new().checkpoint(path, None)
    }

    /// The file whose image starts a drive.
    pub fn on(drive: &Drive) -> Result<Self> {
        Self::on_asking(drive, &refuse_libraries)
    }

    /// The file that starts a drive, which may be of a format that `ask` describes.
    #[doc(hidden)]
    pub fn on_asking(drive: &Drive, ask: AskLibrary) -> Result<Self> {
        let (version, source) = (drive.version()?, drive.as_source()?);
        let found = drive.header()?;
        // Another library reads the file by its path, which may since have been given to another file.
        let is_in_doubt = matches!(found, Found::Library(_));
        let (path, contents) = (source.path.to_path_buf(), found.contents(&source, ask)?);
        let checkpoint =
            Self { path, contents, drive: drive.clone(), starts: HashMap::new(), version };
        if is_in_doubt { checkpoint.verified() } else { Ok(checkpoint) }
    }

    /// Opens the very same files again, in a forked child.
    #[doc(hidden)]
    pub fn open_in_child(&self) -> Result<Self> {
        let (path, starts, drive) =
            (self.path.clone(), self.starts.clone(), self.drive.open_in_child()?);
        Self { path, contents: self.contents.clone(), version: drive.version()?, drive, starts }
            .verified()
    }

    /// An error if its one file has another header than was read. Joined files check theirs by themselves.
    fn verified(self) -> Result<Self> {
        let first = self.contents.iter().find_map(|(_, tensor)| tensor.as_ref().ok());
        if let Some(first) = first.filter(|_| self.starts.is_empty()) {
            first
                .header
                .check(&self.path.to_string_lossy(), |at, data| self.drive.read_at(data, at))?;
        }
        Ok(self)
    }

    /// The tensors' names, in the order of their bytes.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.contents.names()
    }

    /// The tensor `name`. It is an error if there is none, or if its items are not plain numbers.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo> {
        self.contents.get(&self.path, name)
    }

    /// The metadata of its safetensors files together, if they have any.
    pub fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.contents.metadata.as_ref()
    }

    /// The drive of its files.
    pub fn drive(&self) -> &Drive {
        &self.drive
    }

    /// Where one of its tensors starts on [`Checkpoint::drive`].
    pub fn offset_of(&self, tensor: &TensorInfo) -> u64 {
        self.starts.get(&tensor.file).unwrap_or(&0) + tensor.offset
    }

    /// The options of a table of the rows of the tensor `name`, to be opened on [`Checkpoint::drive`].
    pub fn table_options(&self, name: &str) -> Result<TableOptions> {
        let tensor = self.tensor(name)?;
        let Some((&rows, row)) = tensor.shape.split_first() else {
            return Err(error!(
                Invalid,
                "{name:?} in {} is a scalar, which has no rows",
                self.path.display()
            ));
        };
        let mut options = TableOptions::new(row.iter().product::<u64>() * tensor.dtype.size());
        options.offset(self.offset_of(tensor)).rows(rows);
        // A drive of joined files checks their headers by itself.
        if let (true, Some(hash)) = (self.starts.is_empty(), tensor.header.sha256()) {
            options.header(tensor.header.bytes().clone()).header_sha256(hash);
        }
        Ok(options)
    }

    /// Opens the rows of the tensor `name` as a table, which may outlive the checkpoint.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_options(name)?.open(&self.drive)
    }

    /// All of the tensor `name`, for an array at `place` from an output's address. That must have just as many
    /// `bytes`.
    pub fn whole(&self, name: &str, place: u64, bytes: u64) -> Result<Strided> {
        let tensor = self.tensor(name)?;
        if tensor.length != bytes {
            return Err(error!(
                Invalid,
                "{name:?} has {} bytes, and the output {bytes}", tensor.length
            ));
        }
        Ok(Strided {
            offset: self.offset_of(tensor),
            item_size: 1,
            dimensions: vec![(tensor.length, 1)],
            place,
        })
    }

    /// Fills many arrays as [`Drive::load_strided_raw`] does. It fails if another program has written the files
    /// since they were opened.
    ///
    /// # Safety
    /// As for [`Drive::load_raw`].
    pub unsafe fn load_raw(
        &self,
        arrays: &[Strided],
        out: Output,
        progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.drive.load_strided_raw(arrays, out, progress) }?;
        // The headers and every read must all be of one version.
        self.drive.check_unchanged(&self.version)
    }

    /// # Safety
    /// The output must have `bytes`, and its stream must be live.
    unsafe fn load_one(&self, name: &str, out: Output, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.load_raw(&[self.whole(name, 0, bytes as u64)?], out, |_, _| Ok(())) }
    }

    /// Fills `out` with the bytes of the tensor `name`, of which it must have just as many.
    pub fn load_host<T: Item>(&self, name: &str, out: &mut [T]) -> Result<()> {
        // SAFETY: the output is the slice, and any bytes are items.
        unsafe { self.load_one(name, Output::host(out.as_mut_ptr() as u64), size_of_val(out)) }
    }

    /// Does what [`Checkpoint::load_host`] does, for GPU memory, after the work that is on `stream`.
    pub fn load<T: Item>(
        &self,
        stream: &CudaStream,
        name: &str,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let ((gpu, own), bytes) = (Gpu::of(stream)?, out.num_bytes());
        let (address, _used) = out.device_ptr_mut(stream);
        // SAFETY: the output is `out`, which cudarc keeps for the work that `_used` records.
        unsafe { self.load_one(name, Output::device(gpu, own, address), bytes) }
    }

    /// Saves tensors, each with its bytes, as a safetensors file on stable storage. After any failure or crash,
    /// a file that had the name is whole.
    pub fn save(
        path: impl AsRef<Path>,
        tensors: &[(NewTensor, &[u8])],
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<()> {
        let mut inputs = Vec::new();
        for &(tensor, data) in tensors {
            tensor.check_length(data.len() as u64)?;
            inputs.push((tensor, Input::host(data.as_ptr() as u64)));
        }
        // SAFETY: each input is a slice of its tensor's length.
        unsafe { Self::save_raw(path, &inputs, metadata) }
    }

    /// Does what [`Checkpoint::save`] does, from the memory of the host and of any GPUs.
    ///
    /// # Safety
    /// Each input must have its tensor's bytes, and its stream must be live.
    pub unsafe fn save_raw(
        path: impl AsRef<Path>,
        tensors: &[(NewTensor, Input)],
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<()> {
        let described = Vec::from_iter(tensors.iter().map(|(tensor, _)| *tensor));
        let (header, order) = format::safetensors_header(&described, metadata)?;
        let mut file = OpenOptions::new().new_file(path.as_ref())?;
        file.write(&header)?;
        for (tensor, data) in order.into_iter().map(|number| &tensors[number]) {
            // SAFETY: the caller's promise.
            unsafe { file.write_raw(data, tensor.length()?) }?;
        }
        file.commit()
    }
}

impl OpenOptions {
    /// Begins a file that is written in order, and then takes the name `path`.
    #[doc(hidden)]
    pub fn new_file(&self, path: &Path) -> Result<NewFile> {
        NewFile::create(path, self.timeout)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.path).finish()
    }
}
