//! Reads the weights of a Hugging Face checkpoint. The examples share it.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use opwright::{DType, Layout, View};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;

pub fn config<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    let path = folder.join("config.json");
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Each `.safetensors` file of a folder: its bytes, the length of its header, and the header.
pub struct Checkpoint(Vec<(Mmap, usize, Metadata)>);

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                // SAFETY: sound while nobody rewrites the checkpoint.
                let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
                let map = map.with_context(|| format!("cannot read {}", path.display()))?;
                let (length, header) = SafeTensors::read_metadata(&map).map_err(|error| {
                    anyhow!("{} is truncated or not a safetensors file ({error})", path.display())
                })?;
                files.push((map, length, header));
            }
        }
        ensure!(!files.is_empty(), "{} holds no .safetensors file", folder.display());
        Ok(Self(files))
    }

    /// A weight where it lies in its file. Views need no alignment.
    pub fn weight(&self, module: &str) -> Result<View<'_>> {
        let name = format!("{module}.weight");
        let found =
            self.0.iter().find_map(|(map, length, header)| Some((&map[8 + length..], header.info(&name)?)));
        let (data, info) = found.with_context(|| format!("the checkpoint has no {name}"))?;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            other => bail!("{name}: expected F32, F16 or BF16, got {other}"),
        };
        Ok(View::from_bytes(
            &data[info.data_offsets.0..info.data_offsets.1],
            Layout::new(dtype, &info.shape)?,
        )?)
    }
}
