//! The `.safetensors` files that a call takes its tensors from.

pub mod header;

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use memmap2::Mmap;
use opwright::{DType, Layout, View};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use self::header::Header;

pub const DTYPES: [(DType, Dtype); 9] = [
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

/// Parses a path on the command line. A shell leaves the `~` of `--output=~/file` as it is.
pub fn typed_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

/// Whether two names or descriptors are of one file.
pub fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    (first.dev(), first.ino()) == (second.dev(), second.ino())
}

/// The tensors of some files. They are mapped, so taking one weight from a checkpoint reads only that.
#[derive(Default)]
pub struct Inputs(Vec<Input>);

struct Input {
    path: PathBuf,
    file: Metadata,
    map: Mmap,
    /// Where the header ends.
    data: usize,
    header: Header,
}

/// A tensor in an input file.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub file: &'a Metadata,
    pub name: &'a str,
    pub view: View<'a>,
}

impl Inputs {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let open =
            |path: &PathBuf| Input::open(path).with_context(|| format!("cannot read {}", path.display()));
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// The tensor with this name or, failing that, with this name in another letter case.
    pub fn find(&self, name: &str) -> Result<Option<Stored<'_>>> {
        let mut found: Vec<_> =
            self.all().filter(|(_, stored, _)| stored.eq_ignore_ascii_case(name)).collect();
        if found.iter().any(|(_, stored, _)| *stored == name) {
            found.retain(|(_, stored, _)| *stored == name);
        }
        let describe =
            |(input, stored, _): (&Input, &str, _)| format!("{stored:?} in {}", input.path.display());
        match found[..] {
            [] => Ok(None),
            [only @ (input, name, info)] => {
                let view = input.view(info).with_context(|| describe(only))?;
                Ok(Some(Stored { file: &input.file, name, view }))
            }
            [first, second, ..] => bail!("{name:?} could be {} or {}", describe(first), describe(second)),
        }
    }

    /// What there is to choose from, as the end of an error message.
    pub fn hint(&self) -> String {
        const SHOWN: usize = 12;
        let names: Vec<_> = self.all().take(SHOWN).map(|(_, name, _)| format!("{name:?}")).collect();
        match self.all().count() {
            0 => String::new(),
            1..=SHOWN => format!("; the input files hold {}", names.join(", ")),
            count => format!("; the input files hold {} and {} more", names.join(", "), count - SHOWN),
        }
    }

    fn all(&self) -> impl Iterator<Item = (&Input, &str, &TensorInfo)> {
        self.0
            .iter()
            .flat_map(|input| input.header.tensors.iter().map(move |(name, info)| (input, &name[..], info)))
    }
}

impl Input {
    fn open(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let file = File::open(path)?;
        let (header, data) = Header::read(&file)?;
        // SAFETY: sound while nobody rewrites the file. `run` replaces a file, which leaves a mapping as it was.
        let map = unsafe { Mmap::map(&file) }.context("cannot map it into memory")?;
        Ok(Self { path: path.into(), file: file.metadata()?, map, data: data as usize, header })
    }

    fn view(&self, info: &TensorInfo) -> Result<View<'_>> {
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, stored)| *stored == info.dtype) else {
            bail!("its dtype is {}, which no operator takes", info.dtype);
        };
        let bytes = &self.map[self.data..][info.data_offsets.0..info.data_offsets.1];
        Ok(View::from_bytes(bytes, Layout::new(dtype, &info.shape)?)?)
    }
}
