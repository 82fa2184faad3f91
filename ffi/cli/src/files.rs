//! Reading and writing `.safetensors` files.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use opwright::{DType, Layout, Tensor, View};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensors};

const DTYPES: [(DType, Dtype); 9] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::Bool, Dtype::BOOL),
];

/// The tensors of some files. They are mapped, so taking one weight from a checkpoint reads only that.
#[derive(Default)]
pub struct Inputs(Vec<Input>);

struct Input {
    path: PathBuf,
    map: Mmap,
    /// Where the header ends.
    data: usize,
    header: Metadata,
}

impl Inputs {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let open =
            |path: &PathBuf| Input::open(path).with_context(|| format!("cannot read {}", path.display()));
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// The tensor with this name or, failing that, with this name in another letter case.
    pub fn find(&self, name: &str) -> Result<Option<View<'_>>> {
        let mut found: Vec<_> = self.all().filter(|(_, stored)| stored.eq_ignore_ascii_case(name)).collect();
        if found.iter().any(|(_, stored)| stored == name) {
            found.retain(|(_, stored)| stored == name);
        }
        let describe = |(input, stored): &(&Input, String)| format!("{stored:?} in {}", input.path.display());
        match &found[..] {
            [] => Ok(None),
            [only] => only.0.view(&only.1).map(Some).with_context(|| describe(only)),
            [first, second, ..] => bail!("{name:?} could be {} or {}", describe(first), describe(second)),
        }
    }

    /// What there is to choose from, as the end of an error message.
    pub fn hint(&self) -> String {
        const SHOWN: usize = 12;
        let names: Vec<_> = self.all().map(|(_, name)| format!("{name:?}")).collect();
        match names.len() {
            0 => String::new(),
            1..=SHOWN => format!("; the input files hold {}", names.join(", ")),
            count => {
                format!("; the input files hold {} and {} more", names[..SHOWN].join(", "), count - SHOWN)
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = (&Input, String)> {
        self.0.iter().flat_map(|input| input.header.offset_keys().into_iter().map(move |name| (input, name)))
    }
}

impl Input {
    fn open(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        // SAFETY: sound while nobody rewrites the file. `save` replaces a file, which leaves a mapping as it was.
        let map = unsafe { Mmap::map(&File::open(path)?)? };
        let (length, header) = SafeTensors::read_metadata(&map).map_err(|error| {
            anyhow::anyhow!("it is truncated or not a safetensors file ({} bytes; {error})", map.len())
        })?;
        Ok(Self { path: path.into(), map, data: size_of::<u64>() + length, header })
    }

    fn view(&self, name: &str) -> Result<View<'_>> {
        let info = self.header.info(name).context("no such tensor")?;
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, stored)| *stored == info.dtype) else {
            bail!("its dtype is {}, which no operator takes", info.dtype);
        };
        let bytes = &self.map[self.data..][info.data_offsets.0..info.data_offsets.1];
        Ok(View::from_bytes(bytes, Layout::new(dtype, &info.shape)?)?)
    }
}

/// Writes beside `path` and then renames, so that a failure leaves whatever was there.
pub fn save(path: &Path, tensors: &[(String, &Tensor)]) -> Result<()> {
    let mut stored = Vec::new();
    for (name, tensor) in tensors {
        let dtype = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype());
        let (_, dtype) = dtype.with_context(|| format!("safetensors has no {}", tensor.dtype()))?;
        stored.push((name, TensorView::new(*dtype, tensor.shape().to_vec(), tensor.as_bytes())?));
    }

    // A link keeps pointing at its file, and a file keeps its mode.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().filter(|folder| folder.is_dir()).context("its folder does not exist")?;
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    if let Ok(old) = fs::metadata(&path) {
        ensure!(old.is_file(), "it is not a regular file");
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(&safetensors::serialize(stored, None)?)?;
    file.as_file().sync_all()?;
    file.persist(&path).map_err(|failure| failure.error)?;
    Ok(())
}
