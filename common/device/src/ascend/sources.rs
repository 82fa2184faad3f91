//! The folder of Ascend C that is compiled for a SoC, here or on the machine that has it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use opwright_core::DType;
use opwright_core::npu::Soc;

use super::toolkit::COMPILERS;
use super::{VERSION, library_name};
use crate::toolchain::header;

/// The one file that is compiled. It includes every kernel.
const MAIN: &str = "opwright.asc";

/// The variants of the kernels to build. A tiling key is the code of a dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys(u32);

impl Keys {
    /// Every variant that a SoC can have.
    pub const ALL: Self = Self(u32::MAX);

    /// Those of `dtypes` that it has.
    pub fn among(self, dtypes: &[DType]) -> impl Iterator<Item = DType> {
        dtypes.iter().copied().filter(move |&dtype| self.0 >> dtype as u32 & 1 == 1)
    }

    fn bits(self, dtypes: &[DType]) -> u32 {
        self.among(dtypes).map(|dtype| 1 << dtype as u32).sum()
    }
}

impl FromStr for Keys {
    type Err = String;

    /// Takes numbers or dtypes, with semicolons, commas or spaces between them.
    fn from_str(text: &str) -> Result<Self, String> {
        let known = Soc::Ascend910b.vector_dtypes();
        let refuse = |word: &str| {
            let keys: Vec<_> = known.iter().map(|&dtype| format!("{} or {dtype}", dtype as u32)).collect();
            format!("expected tiling keys among {}; got {word:?}", keys.join(", "))
        };
        let mut keys = Self(0);
        for word in text.split([';', ',', ' ', '\t', '\r', '\n']).filter(|word| !word.is_empty()) {
            let named = |dtype: &&DType| word.parse() == Ok(**dtype as u32) || word.parse() == Ok(**dtype);
            keys.0 |= 1 << *known.iter().find(named).ok_or_else(|| refuse(word))? as u32;
        }
        if keys.0 == 0 { Err(refuse(text)) } else { Ok(keys) }
    }
}

/// The flags that may name a SoC, in the order that they are tried. Releases of the compiler take different ones.
pub(super) fn targets(soc: Soc) -> Vec<String> {
    let architecture = soc.npu_arch().map(|name| format!("--npu-arch={name}"));
    architecture.into_iter().chain([format!("--npu-soc={}", soc.variants()[0].0)]).collect()
}

/// The compiler's arguments, but for its target, the toolkit's folders and the output. Paths are within [`Sources`].
pub(super) fn arguments(soc: Soc, keys: Keys) -> Vec<String> {
    let fixed = ["-shared", "-fPIC", "-O2", "-std=c++17", MAIN, "-I.", "-Icommon"].map(String::from);
    let own = [
        format!("-Icommon/{}", soc.architectures()[0]),
        format!("-DOW_MOVES_BYTES={}", u8::from(soc.moves_bytes())),
        format!("-DOW_VECTOR_KEYS={}", keys.bits(soc.vector_dtypes())),
        format!("-DOW_CUBE_KEYS={}", keys.bits(soc.cube_dtypes())),
    ];
    fixed.into_iter().chain(own).collect()
}

/// The text of each file, by its path within the folder.
pub struct Sources(pub BTreeMap<PathBuf, String>);

impl Sources {
    /// The kernels of these families of the workspace at `root`, with the architecture folders of these SoCs.
    pub fn new(root: &Path, families: &[&str], socs: &BTreeSet<Soc>, keys: Keys) -> io::Result<Self> {
        let mut folders =
            BTreeMap::from([("common".to_owned(), root.join("common/device/src/ascend/kernel"))]);
        for architecture in socs.iter().flat_map(|soc| soc.architectures()) {
            folders.insert(format!("common/{architecture}"), folders["common"].join(architecture));
        }
        for &family in families {
            let crate_folder = root.join("ops").join(family);
            let own = crate_folder.join("src/kernel/ascend");
            let has_kernels = own.is_dir() || own.with_extension("rs").is_file();
            if has_kernels && fs::read_to_string(crate_folder.join("Cargo.toml"))?.contains("opwright-gemm") {
                folders.insert("gemm".into(), root.join("common/gemm/src/ascend"));
            }
            folders.extend(own.is_dir().then(|| (family.into(), own)));
        }

        let mut files = BTreeMap::new();
        let mut params = [
            include_str!("../../../core/src/gpu/params.rs"),
            include_str!("../../../core/src/npu/params.rs"),
        ]
        .map(String::from)
        .to_vec();
        for (name, folder) in &folders {
            for entry in fs::read_dir(folder)? {
                let (file, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
                if file == "params.rs" {
                    params.push(fs::read_to_string(path)?);
                } else if path.extension().is_some_and(|extension| extension == "h" || extension == "asc") {
                    files.insert(Path::new(name).join(file), fs::read_to_string(path)?);
                }
            }
        }
        let kernels =
            files.keys().filter(|path| path.extension().is_some_and(|extension| extension == "asc"));
        let mut main: String = kernels.map(|path| format!("#include \"{}\"\n", path.display())).collect();
        _ = writeln!(main, "\nextern \"C\" const char* ow_ascend_version() {{ return {VERSION:?}; }}");
        main += "extern \"C\" uint32_t ow_ascend_keys() { return OW_VECTOR_KEYS; }\n";
        let headers = params.iter().map(|rust| header(rust).map_err(io::Error::other));
        files.insert("tiling_data.h".into(), headers.collect::<io::Result<_>>()?);
        files.insert(MAIN.into(), main);
        files.insert("compile.sh".into(), script(socs, keys));
        Ok(Self(files))
    }

    /// Writes them into a folder.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        self.0.iter().try_for_each(|(path, text)| {
            let path = folder.join(path);
            fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(path, text))
        })
    }
}

fn script(socs: &BTreeSet<Soc>, keys: Keys) -> String {
    let mut cases = String::new();
    for &soc in socs {
        _ = writeln!(
            cases,
            "{soc}) library={} && flags='{}' && set -- {} ;;",
            library_name(soc),
            targets(soc).join(" "),
            arguments(soc, keys).join(" ")
        );
    }
    let names: Vec<_> = socs.iter().map(|soc| soc.name()).collect();
    let template = include_str!("compile.sh").replace("# @CASES@\n", &cases);
    template.replace("@SOCS@", &names.join(" | ")).replace("@COMPILERS@", &COMPILERS.join(" "))
}
