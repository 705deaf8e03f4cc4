//! Files' headers. Whatever they say, each tensor that they give lies within its file.

use nvm_gpu::raw::format::{Found, Source, read_header};

/// The first byte picks what is put before the others, so that a fuzzer soon gets past each magic.
pub fn check(input: &[u8]) {
    let Some((kind, rest)) = input.split_first() else { return };
    let (name, start) = match kind % 4 {
        0 => ("a", [b"\x93NUMPY\x01\x00", &(rest.len() as u16 / 2).to_le_bytes()[..]].concat()),
        1 => (
            "a",
            (rest.iter().rposition(|&it| it == b'}').map_or(0, |end| end + 1) as u64)
                .to_le_bytes()
                .into(),
        ),
        2 => ("a.fbin", Vec::new()),
        _ => ("a", Vec::new()),
    };
    let file = [&start, rest].concat();
    let Ok(Found::Contents(contents)) = read_header(&Source::memory(name, &file)) else { return };
    for tensor in contents.iter().filter_map(|(_, tensor)| tensor.as_ref().ok()) {
        let items = if tensor.shape.contains(&0) { 0 } else { tensor.shape.iter().product() };
        assert_eq!(tensor.length, items * tensor.dtype.size());
        assert!(tensor.offset + tensor.length <= file.len() as u64);
        assert!(tensor.header.bytes().end <= tensor.offset);
    }
}
