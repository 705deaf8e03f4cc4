//! NVIDIA's run-time compiler. It is loaded by path, since pip puts it where no loader looks.

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_int, c_void},
    fs, mem,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr,
};

use libloading::Library;

use super::{Program, headers};
use crate::{Result, error};

type Handle = *mut c_void;
type Strings = *const *const c_char;

/// What compiling gives.
pub struct Compiled {
    /// Native code.
    pub cubin: Vec<u8>,
    /// The PTX that it came from.
    pub ptx: String,
}

/// What is compiled.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    /// What messages and the cache call it.
    pub name: &'a str,
    pub text: &'a str,
    /// What it includes besides [`headers`].
    pub headers: &'static [(&'static str, &'static str)],
}

impl From<&Program> for Source<'_> {
    fn from(program: &Program) -> Self {
        Self { name: program.entry, text: program.source, headers: program.headers }
    }
}

/// One installed copy of the compiler.
pub struct Nvrtc {
    library: Library,
    _builtins: Vec<Library>,
    path: PathBuf,
    version: (u32, u32),
    architectures: Vec<u32>,
}

/// NVRTC looks for its built-in headers' library by name, and so finds one that is loaded already.
fn load_builtins(beside: &Path) -> Vec<Library> {
    let entries = beside.parent().and_then(|directory| fs::read_dir(directory).ok());
    let wanted = |entry: &fs::DirEntry| {
        entry.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so.")
    };
    let paths = entries.into_iter().flatten().flatten().filter(wanted);
    // SAFETY: it is a part of NVRTC, whose initialisers are fit to run.
    paths.filter_map(|entry| unsafe { Library::new(entry.path()) }.ok()).collect()
}

/// Where the loader found it. A bare name also finds the copy that PyTorch has loaded from pip's.
fn file_of(library: &Library) -> Option<PathBuf> {
    // SAFETY: the symbol is only used as an address. All zeros is a valid `Dl_info`, and the name
    // that `dladdr` stores there is a string that lives as long as the library.
    unsafe {
        let symbol = *library.get::<*const c_void>(b"nvrtcVersion").ok()?;
        let mut found: libc::Dl_info = mem::zeroed();
        let named = libc::dladdr(symbol, &mut found) != 0 && !found.dli_fname.is_null();
        named.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> =
        texts.into_iter().map(|text| CString::new(text).expect("source has no NUL")).collect();
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    (owned, pointers)
}

impl Nvrtc {
    /// Loads the library at `path`, or with this name on the loader's search path.
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: it is NVRTC, whose initialisers are fit to run.
        let library = unsafe { Library::new(path) }.map_err(|cause| {
            let cause = std::error::Error::source(&cause).unwrap_or(&cause).to_string();
            error!(Unsupported, "cannot load NVRTC: {cause}")
        })?;
        let path = file_of(&library).unwrap_or_else(|| path.to_owned());
        let _builtins = load_builtins(&path);
        let mut nvrtc =
            Self { library, _builtins, path, version: (0, 0), architectures: Vec::new() };
        type One = unsafe extern "C" fn(*mut c_int) -> c_int;
        type Two = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: these are the functions' signatures, and the list has room for `count` ints.
        let architectures = unsafe {
            nvrtc.function::<Two>("nvrtcVersion")?(&mut major, &mut minor);
            nvrtc.function::<One>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            nvrtc.function::<One>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            architectures
        };
        nvrtc.version = (major as u32, minor as u32);
        nvrtc.architectures = architectures.into_iter().map(|number| number as u32).collect();
        Ok(nvrtc)
    }

    /// Its major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// Where it was loaded from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The GPUs that it compiles for, as in `sm_90`.
    pub fn architectures(&self) -> &[u32] {
        &self.architectures
    }

    /// # Safety
    /// `F` must be the function's type, and the result must not outlive `self`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { self.library.get::<F>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            error!(
                Unsupported,
                "{} is not NVRTC 11.2 or later: it lacks {name}",
                self.path.display()
            )
        })
    }

    /// One of a program's outputs, by the name in `nvrtcGet...`.
    ///
    /// # Safety
    /// `program` must be live.
    unsafe fn output(&self, program: Handle, name: &str) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Handle, *mut u8) -> c_int;
        let mut size = 0;
        // SAFETY: these are the functions' signatures, and `bytes` has the size that was reported.
        unsafe {
            self.function::<Size>(&format!("nvrtcGet{name}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                self.function::<Get>(&format!("nvrtcGet{name}"))?(program, bytes.as_mut_ptr());
            }
            Ok(bytes)
        }
    }

    /// The options that [`Nvrtc::compile`] passes.
    pub(super) fn options(architecture: u32, defines: &[&str]) -> Vec<String> {
        let fixed = [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into()];
        fixed.into_iter().chain(defines.iter().map(|name| format!("-D{name}"))).collect()
    }

    /// Compiles to native code, so that the driver's JIT takes no part.
    pub fn compile(
        &self,
        program: &Program,
        architecture: u32,
        defines: &[&str],
    ) -> Result<Compiled> {
        self.compile_source(program.into(), architecture, defines)
    }

    pub(super) fn compile_source(
        &self,
        source: Source<'_>,
        architecture: u32,
        defines: &[&str],
    ) -> Result<Compiled> {
        if source.text.contains('\0') {
            return Err(error!(Usage, "cannot compile source that has a NUL character"));
        }
        type Create = unsafe extern "C" fn(
            *mut Handle,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Handle, c_int, Strings) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Handle) -> c_int;
        let all = || headers().into_iter().chain(source.headers.iter().copied());
        let (_names, names) = c_strings(all().map(|header| header.0));
        let (_texts, texts) = c_strings(all().map(|header| header.1));
        let (_main, main) = c_strings([source.text, source.name]);
        let (_options, options) =
            c_strings(Self::options(architecture, defines).iter().map(String::as_str));
        let mut handle = ptr::null_mut();
        // SAFETY: these are the functions' signatures, the strings outlive the calls, and the
        // program is live from its creation to its destruction.
        let (status, [log, cubin, ptx]) = unsafe {
            let create = self.function::<Create>("nvrtcCreateProgram")?;
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.function::<Destroy>("nvrtcDestroyProgram")?;
            let status = create(
                &mut handle,
                main[0],
                main[1],
                names.len() as c_int,
                texts.as_ptr(),
                names.as_ptr(),
            );
            if status != 0 {
                return Err(error!(Gpu, "nvrtcCreateProgram failed with error {status}"));
            }
            let status = compile(handle, options.len() as c_int, options.as_ptr());
            let outputs = ["ProgramLog", "CUBIN", "PTX"].map(|name| self.output(handle, name));
            destroy(&mut handle);
            (status, outputs)
        };
        let text =
            |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
        if status != 0 {
            let (entry, (major, minor)) = (source.name, self.version);
            let what =
                format!("NVRTC {major}.{minor} cannot compile {entry} for sm_{architecture}");
            return Err(error!(Gpu, "{what}:\n{}", text(log?).trim_end()));
        }
        Ok(Compiled { cubin: cubin?, ptx: text(ptx?) })
    }
}
