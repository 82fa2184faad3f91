//! The header of a `.safetensors` file.
//!
//! The `safetensors` crate's own parser keeps the last of two tensors of one name, and needs more
//! than ten times a header's size in memory.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::TensorInfo;
use serde::de::{MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserializer, Serialize, Serializer};

/// The size of the number that a file starts with, which is the length of its JSON.
const PREFIX: usize = size_of::<u64>();
/// The format's limit on that length.
const MAX_JSON: u64 = 100_000_000;
const METADATA: &str = "__metadata__";

/// What is often taken for a safetensors file, by its first bytes.
const OTHER_FORMATS: [(&[u8], &str); 11] = [
    (b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the file that it stands for"),
    (b"/annex/objects/", "a git-annex pointer; `git annex get` fetches the file that it stands for"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint (.pt, .pth, .bin) or NumPy's .npz"),
    (b"\x80", "a Python pickle, such as an older PyTorch checkpoint (.pt, .pth, .bin)"),
    (b"GGUF", "a GGUF file"),
    (b"\x93NUMPY", "a NumPy array (.npy)"),
    (b"\x89HDF", "an HDF5 file"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"<", "HTML or XML, such as the page that a failed download leaves"),
    (b"{", "JSON, such as a configuration or the index of a checkpoint's shards"),
];

#[derive(Default)]
pub struct Header {
    pub metadata: Option<BTreeMap<String, String>>,
    /// In the order of their data.
    pub tensors: Vec<(String, TensorInfo)>,
}

impl Header {
    /// Checks it against the file's size, and also returns where the data starts.
    pub fn read(file: &File) -> Result<(Self, u64)> {
        let size = file.metadata()?.len();
        let mut start = vec![0; size.min(32) as usize];
        file.read_exact_at(&mut start, 0)?;
        let length = start.first_chunk().map(|prefix| u64::from_le_bytes(*prefix));
        let Some(length) = length.filter(|length| *length <= MAX_JSON) else {
            match OTHER_FORMATS.iter().find(|(magic, _)| length.is_some() && start.starts_with(magic)) {
                Some((_, format)) => bail!("it is not a safetensors file, but {format}"),
                None if length.is_some() => bail!("it is not a safetensors file"),
                None => bail!("it is truncated or not a safetensors file: it has only {size} bytes"),
            }
        };
        let data = PREFIX as u64 + length;
        ensure!(data <= size, "it is truncated: it has {size} bytes, and its header alone needs {data}");

        let mut json = vec![0; length as usize];
        file.read_exact_at(&mut json, PREFIX as u64)?;
        let mut header = Self::parse(&json).context("its header is not that of a safetensors file")?;
        header.tensors.sort_unstable_by_key(|(_, info)| info.data_offsets);
        let needed = data.saturating_add(header.check()? as u64);
        ensure!(needed <= size, "it is truncated: it has {size} bytes of {needed}");
        ensure!(needed == size, "it has {} bytes after its last tensor", size - needed);
        Ok((header, data))
    }

    fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let mut deserializer = serde_json::Deserializer::from_slice(json);
        let header = deserializer.deserialize_map(Self::default())?;
        deserializer.end().map(|()| header)
    }

    /// Returns the size of the data, which the tensors must cover exactly.
    fn check(&self) -> Result<usize> {
        let mut names: Vec<_> = self.tensors.iter().map(|(name, _)| name).collect();
        names.sort_unstable();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("it has two tensors named {:?}", pair[0]);
        }
        self.tensors.iter().try_fold(0, |end, (name, info)| {
            let (start, next) = info.data_offsets;
            ensure!(start == end, "the data of {name:?} starts at byte {start}, not at {end}");
            let bits = info.shape.iter().fold(info.dtype.bitsize(), |bits, &n| bits.saturating_mul(n));
            ensure!(
                bits.is_multiple_of(8) && next.checked_sub(start) == Some(bits / 8),
                "the data of {name:?} has not the size that its dtype and shape give"
            );
            Ok(next)
        })
    }

    /// All that a file has before its data, which then starts at a multiple of 8.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; PREFIX];
        serde_json::to_writer(&mut bytes, self)?;
        bytes.resize(bytes.len().next_multiple_of(8), b' ');
        let length = (bytes.len() - PREFIX) as u64;
        ensure!(length <= MAX_JSON, "its header would pass the {MAX_JSON} bytes that safetensors allows");
        bytes[..PREFIX].copy_from_slice(&length.to_le_bytes());
        Ok(bytes)
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object that describes tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match &name[..] {
                METADATA if self.metadata.is_some() => {
                    return Err(serde::de::Error::duplicate_field(METADATA));
                }
                METADATA => self.metadata = map.next_value()?,
                _ => self.tensors.push((name, map.next_value()?)),
            }
        }
        Ok(self)
    }
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        self.metadata.iter().try_for_each(|metadata| map.serialize_entry(METADATA, metadata))?;
        self.tensors.iter().try_for_each(|(name, info)| map.serialize_entry(name, info))?;
        map.end()
    }
}
