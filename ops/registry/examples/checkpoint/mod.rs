//! Reads the folder of a Hugging Face checkpoint as transformers does. The examples share it.

pub mod config;

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use opwright::{DType, Layout, View};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde::de::DeserializeOwned;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The names that transformers 5 has for Granite's experts. It saves them if told not to keep the original ones.
const RENAMED: [(&str, &str); 3] = [
    ("router.layer.weight", "router.weight"),
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
];

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub struct Checkpoint {
    shards: Vec<Shard>,
    /// The shard that each tensor is taken from.
    places: HashMap<String, usize>,
}

struct Shard {
    path: PathBuf,
    map: Mmap,
    /// Where the header ends.
    data: usize,
    header: Metadata,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, PathBuf>,
}

impl Checkpoint {
    /// Takes `model.safetensors` or else what the index names, and no file that an earlier save has left
    /// beside them. With neither, it takes every `.safetensors` file, unless two hold the same tensor.
    pub fn open(folder: &Path) -> Result<Self> {
        // A link whose file is gone is an error, and no reason to take other weights.
        let has = |name: &str| folder.join(name).symlink_metadata().is_ok();
        ensure!(!has("adapter_config.json"), "adapter_config.json: this example cannot apply an adapter");
        if has(WEIGHTS) {
            return Self::from_files(vec![folder.join(WEIGHTS)]);
        }
        if has(INDEX) {
            return Self::from_index(folder, read_json(&folder.join(INDEX))?);
        }
        let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
        ensure!(!paths.is_empty(), "{} holds no .safetensors file", folder.display());
        paths.sort();
        Self::from_files(paths)
    }

    fn from_files(paths: Vec<PathBuf>) -> Result<Self> {
        let shards = paths.into_iter().map(Shard::open).collect::<Result<Vec<_>>>()?;
        let mut places = HashMap::new();
        for (place, shard) in shards.iter().enumerate() {
            for name in shard.header.offset_keys() {
                if let Some(other) = places.insert(name.clone(), place) {
                    let [first, second] = [&shards[other], shard].map(|shard| shard.path.display());
                    bail!("{name} is in both {first} and {second}, and no {INDEX} says which to take");
                }
            }
        }
        Ok(Self { shards, places })
    }

    fn from_index(folder: &Path, index: Index) -> Result<Self> {
        let mut shards: Vec<Shard> = Vec::new();
        let mut places = HashMap::new();
        for (name, file) in index.weight_map {
            let path = folder.join(file);
            let place = shards.iter().position(|shard| shard.path == path).unwrap_or(shards.len());
            if place == shards.len() {
                shards.push(Shard::open(path)?);
            }
            let Shard { path, header, .. } = &shards[place];
            ensure!(
                header.info(&name).is_some(),
                "{} lacks {name}, which {INDEX} puts there",
                path.display()
            );
            places.insert(name, place);
        }
        Ok(Self { shards, places })
    }

    pub fn has(&self, module: &str) -> bool {
        self.stored_name(module).is_some()
    }

    /// A weight where it lies in its file. Views need no alignment.
    pub fn weight(&self, module: &str) -> Result<View<'_>> {
        let name =
            self.stored_name(module).with_context(|| format!("the checkpoint has no {module}.weight"))?;
        let Shard { map, data, header, .. } = &self.shards[self.places[&name]];
        let info = header.info(&name).expect("`places` was checked against the headers");
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            other => bail!("{name}: expected F32, F16 or BF16, got {other}"),
        };
        let bytes = &map[*data..][info.data_offsets.0..info.data_offsets.1];
        Ok(View::from_bytes(bytes, Layout::new(dtype, &info.shape)?)?)
    }

    fn stored_name(&self, module: &str) -> Option<String> {
        let name = format!("{module}.weight");
        let renamed = RENAMED.iter().find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?)));
        [name].into_iter().chain(renamed).find(|name| self.places.contains_key(name))
    }
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let shown = path.display();
        // SAFETY: sound while nobody rewrites the checkpoint.
        let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = map.with_context(|| format!("cannot read {shown}"))?;
        let is_pointer = map.starts_with(b"version https://git-lfs");
        ensure!(!is_pointer, "{shown} is a Git LFS pointer; `git lfs pull` fetches the weights");
        ensure!(!map.starts_with(b"PK\x03\x04"), "{shown} is a zip archive, such as torch.save writes");
        let (length, header) = SafeTensors::read_metadata(&map)
            .map_err(|error| anyhow!("{shown} is truncated or not a safetensors file ({error})"))?;
        Ok(Self { path, map, data: size_of::<u64>() + length, header })
    }
}
