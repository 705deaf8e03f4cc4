//! Where tensors are in files, by those files' headers. Nothing here reads a tensor's own bytes.

mod contents;
mod dtype;
mod folder;
mod foreign;
mod model;
mod npy;
mod npz;
mod recognise;
mod safetensors;
mod source;
mod vectors;

pub use self::{
    contents::{Contents, TensorInfo, choose, no_such_tensor},
    dtype::DType,
    folder::is_model,
    foreign::Library,
    model::Model,
    npy::header_for as npy_header,
    npz::{ZipMember, zip_members},
    recognise::{AskLibrary, Found, has_header, read_header},
    safetensors::{NewTensor, header_for as safetensors_header},
    source::Source,
};
