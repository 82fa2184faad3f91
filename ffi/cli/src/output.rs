//! Adding results to a `.safetensors` file, without losing what it holds.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use opwright::{Kind, Tensor};
use safetensors::tensor::TensorInfo;

use crate::files::header::Header;
use crate::files::{DTYPES, Stored, is_same_file};
use crate::replace::replace;

/// An output of a call, or an argument that it has updated.
pub struct Saved<'a> {
    pub name: String,
    pub tensor: &'a Tensor,
    /// Where an updated argument was read from.
    pub origin: Option<Stored<'a>>,
}

/// Where a tensor's bytes are.
enum Data<'a> {
    Memory(&'a [u8]),
    /// In the old file, from this offset.
    File(&'a File, u64),
}

/// Returns how many of the file's own tensors it has kept. With `overwrite`, a result replaces any tensor of its name.
pub fn save(path: &Path, results: &[Saved], overwrite: bool) -> Result<usize> {
    replace(path, |old, new| {
        let mut tensors = Vec::new();
        let mut metadata = None;
        if let Some(old) = old
            && old.metadata()?.len() > 0
        {
            let (header, data) = Header::read(old).context("what is there would be lost")?;
            let may_overwrite = overwrite || holds_only_results(&header);
            metadata = header.metadata;
            for (name, info) in header.tensors {
                let start = data + info.data_offsets.0 as u64;
                match results.iter().find(|result| result.name == name) {
                    Some(result) => ensure!(
                        may_overwrite || result.updates(old)? || result.equals(&info, old, start)?,
                        "its own tensor {name:?} would be lost; name another file, or give --overwrite"
                    ),
                    None => tensors.push((name, info, Data::File(old, start))),
                }
            }
        }
        let kept = tensors.len();
        for result in results {
            tensors.push((result.name.clone(), result.info()?, Data::Memory(result.tensor.as_bytes())));
        }
        write(new, Header { metadata, tensors: Vec::new() }, tensors)?;
        Ok(kept)
    })
}

/// Whether it could have been written by `run` alone: each name is one that some operator gives a result.
fn holds_only_results(header: &Header) -> bool {
    let mut names = HashSet::new();
    for definition in opwright::definitions() {
        let updated = definition.params.iter().filter(|param| matches!(param.kind, Kind::Updated(_)));
        names.extend(
            definition.outputs.iter().map(|output| output.name).chain(updated.map(|param| param.name)),
        );
    }
    let is_result = |name: &str| match name.split_once('.') {
        Some((list, index)) => names.contains(list) && index.parse::<usize>().is_ok(),
        None => names.contains(name),
    };
    header.metadata.is_none() && header.tensors.iter().all(|(name, _)| is_result(name))
}

fn write(mut file: &File, mut header: Header, mut tensors: Vec<(String, TensorInfo, Data)>) -> Result<()> {
    // The widest elements come first, so that each tensor is aligned.
    tensors.sort_by_key(|(_, info, _)| Reverse(info.dtype.bitsize()));
    let mut parts = Vec::new();
    let mut end = 0;
    for (name, info, data) in tensors {
        let length = info.data_offsets.1 - info.data_offsets.0;
        header.tensors.push((name, TensorInfo { data_offsets: (end, end + length), ..info }));
        parts.push((data, length as u64));
        end += length;
    }
    file.write_all(&header.to_bytes()?)?;
    for (data, length) in parts {
        match data {
            Data::Memory(bytes) => file.write_all(bytes)?,
            Data::File(mut old, start) => {
                old.seek(SeekFrom::Start(start))?;
                ensure!(io::copy(&mut old.take(length), &mut file)? == length, "it was cut short meanwhile");
            }
        }
    }
    Ok(())
}

impl Saved<'_> {
    fn info(&self) -> Result<TensorInfo> {
        let tensor = self.tensor;
        let dtype = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype());
        let &(_, dtype) = dtype.with_context(|| format!("safetensors has no {}", tensor.dtype()))?;
        Ok(TensorInfo { dtype, shape: tensor.shape().into(), data_offsets: (0, tensor.bytes()) })
    }

    /// Whether it is this file's tensor of its name, updated in place.
    fn updates(&self, file: &File) -> Result<bool> {
        let file = file.metadata()?;
        Ok(self.origin.is_some_and(|origin| origin.name == self.name && is_same_file(origin.file, &file)))
    }

    fn equals(&self, stored: &TensorInfo, file: &File, start: u64) -> Result<bool> {
        const BLOCK: usize = 1 << 20;
        if self.info()?.dtype != stored.dtype || self.tensor.shape() != stored.shape {
            return Ok(false);
        }
        let mut block = vec![0; BLOCK];
        for (own, offset) in self.tensor.as_bytes().chunks(BLOCK).zip((start..).step_by(BLOCK)) {
            file.read_exact_at(&mut block[..own.len()], offset)?;
            if *own != block[..own.len()] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
