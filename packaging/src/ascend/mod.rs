//! Bundles for Ascend NPUs.

mod descriptors;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use opwright_codegen::{Catalog, OPS_INFO, ops_info_name, workspace_root};
use opwright_core::npu::{Npu, Soc};
use opwright_device::ascend::{Cann, Keys, Sources, library_name};
use opwright_device::toolchain::Machine;

pub use self::descriptors::{leave_out_stand_ins, link_runtime};
use crate::options::Options;
use crate::tree::Tree;

/// What `--soc` asks for.
pub enum Request {
    None,
    /// A package that installs nothing, as this SoC is unknown.
    Empty(String),
    Kernels(Kernels),
}

pub struct Kernels {
    pub socs: BTreeSet<Soc>,
    keys: Keys,
    /// Without one, only the sources ship.
    toolkit: Option<Cann>,
}

impl Request {
    pub fn new(options: &Options, machine: &Machine) -> Result<Self> {
        if options.soc.is_empty() {
            return Ok(Self::None);
        }
        // A space is within a name, as in "Ascend 910B3", or else between two.
        let words = options.soc.iter().flat_map(|list| list.split([',', ';'])).flat_map(|name| {
            if name.parse::<Npu>().is_ok() { vec![name] } else { name.split_whitespace().collect() }
        });
        let mut socs = BTreeSet::new();
        for word in words {
            match word.parse::<Npu>() {
                Ok(npu) => socs.insert(npu.soc),
                Err(_) if options.empty_if_unknown => return Ok(Self::Empty(word.into())),
                Err(error) => return Err(error.of_argument("--soc").into()),
            };
        }
        ensure!(!socs.is_empty(), "--soc names no SoC");
        ensure!(
            options.backend.trim().eq_ignore_ascii_case("cpu"),
            "a bundle is for --soc or for a --backend, not both"
        );

        let typed = options.tiling_key.join(";");
        let keys = if options.tiling_key.is_empty() { Ok(Keys::ALL) } else { typed.parse() };
        let keys = keys.map_err(anyhow::Error::msg).context("--tiling-key")?;
        for soc in &socs {
            ensure!(
                keys.among(soc.vector_dtypes()).count() > 0,
                "--tiling-key {typed:?} leaves {soc} no kernel, as it lacks those dtypes"
            );
        }
        if options.jit {
            return Ok(Self::Kernels(Kernels { socs, keys, toolkit: None }));
        }
        let toolkit = Cann::find(machine).map_err(anyhow::Error::msg).context("--soc")?.context(
            "--soc needs a CANN toolkit to compile the kernels, and there is none: \
             set ASCEND_HOME_PATH to one, or pass --jit to ship their sources",
        )?;
        let native = options.target.arch() == std::env::consts::ARCH;
        ensure!(native, "kernels are compiled with this machine's toolkit, so --target needs --jit");
        Ok(Self::Kernels(Kernels { socs, keys, toolkit: Some(toolkit) }))
    }
}

impl Kernels {
    /// The libraries or the sources, and each SoC's ops-info.
    ///
    /// CANN loads whatever is in `op_impl/ai_core/tbe/config` and `kernel`, and would then look for a tiling
    /// library of its own kind. So nothing goes there.
    pub fn files(&self, catalog: &Catalog, vendor: &str) -> Result<Tree> {
        let sources = Sources::new(workspace_root(), &catalog.families(), &self.socs, self.keys)?;
        let (mut tree, mut has_kernels) = (Tree::default(), false);
        for soc in &self.socs {
            let name = ops_info_name(soc.name());
            let mut info: BTreeMap<String, serde_json::Value> =
                serde_json::from_slice(&fs::read(workspace_root().join(OPS_INFO).join(&name))?)?;
            info.retain(|name, _| catalog.operators.iter().any(|operator| operator.ascend_name() == *name));
            has_kernels |= !info.is_empty();
            tree.data(Path::new("share/ascend").join(name), serde_json::to_string_pretty(&info)? + "\n");
        }
        ensure!(has_kernels, "none of these operators has a kernel for {}", self.names());

        let Some(toolkit) = &self.toolkit else {
            let folder = Path::new("op_impl/ai_core/tbe").join(format!("{vendor}_impl/ascendc"));
            sources.0.into_iter().for_each(|(path, text)| tree.data(folder.join(path), text));
            return Ok(tree);
        };
        let scratch = tempfile::tempdir()?;
        sources.write(scratch.path())?;
        for &soc in &self.socs {
            eprint!("{}", toolkit.compile(scratch.path(), soc, self.keys).map_err(anyhow::Error::msg)?);
            let library =
                fs::read(scratch.path().join(library_name(soc))).context("the compiler wrote no library")?;
            tree.program(Path::new("op_api/lib").join(library_name(soc)), library);
        }
        Ok(tree)
    }

    pub fn names(&self) -> String {
        self.socs.iter().map(|soc| soc.name()).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn request(args: &[&str]) -> Result<Request> {
        let machine = Machine { root: "/nonexistent".into(), variables: [].into() };
        Request::new(&Options::try_parse_from([&["packaging"], args].concat())?, &machine)
    }

    fn kernels(args: &[&str]) -> Kernels {
        let Request::Kernels(kernels) = request(args).unwrap() else { panic!("{args:?} asks for kernels") };
        kernels
    }

    fn paths(args: &[&str], ops: &str) -> Result<Vec<String>> {
        let catalog = crate::select::select(Catalog::read(workspace_root())?, &[ops.into()], false)?;
        Ok(kernels(args)
            .files(&catalog, "mine")?
            .0
            .into_keys()
            .map(|path| path.display().to_string())
            .collect())
    }

    #[test]
    fn socs_are_read_as_people_type_them() {
        let typed =
            ["--jit", "--soc", "Ascend 910B3, ASCEND310P;", "kirinx90 Ascend950PR_9589", "--soc=ascend910b"];
        assert_eq!(kernels(&typed).names(), "ascend310p,ascend910b,ascend950,kirinx90");
    }

    #[test]
    fn what_cannot_be_built_is_refused_before_the_build() {
        for (args, text) in [
            (&["--soc=ascend910b"][..], "set ASCEND_HOME_PATH to one, or pass --jit"),
            (&["--soc=ascend910b,ascend911", "--jit"], "got \"ascend911\""),
            (&["--soc=Ascend910B", "--jit"], "first-generation"),
            (&["--soc= , ", "--jit"], "names no SoC"),
            (&["--soc=310p", "--jit", "--tiling_key=2"], "leaves ascend310p no kernel"),
            (&["--soc=310p", "--jit", "--tiling-key=1;3"], "got \"3\""),
            (&["--soc=310p", "--jit", "--backend=nvidia"], "not both"),
            (&["--soc=310p", "--jit", "--static"], "cannot be used with"),
            (&["--jit"], "--soc"),
        ] {
            let error = format!("{:#}", request(args).err().unwrap());
            assert!(error.contains(text), "{args:?}: {error}");
        }
        assert!(
            matches!(request(&["--soc=910b,h100", "--empty-if-unknown"]), Ok(Request::Empty(name)) if name == "h100")
        );
        assert!(
            paths(&["--soc=910b", "--jit"], "sampling").unwrap_err().to_string().contains("has a kernel")
        );
    }

    #[test]
    fn ops_info_lists_the_dtypes_that_each_soc_has() {
        let catalog = Catalog::read(workspace_root()).unwrap();
        for (soc, rms_norm, linear) in [
            ("ascend310p", "float32,float16,float16", Some("float16,float16")),
            (
                "ascend910b",
                "float32,float16,float16,bfloat16,bfloat16",
                Some("float32,float16,float16,bfloat16,bfloat16"),
            ),
            ("kirinx90", "float32,float16,float16", None),
        ] {
            let tree = kernels(&["--jit", "--soc", soc]).files(&catalog, "mine").unwrap();
            let bytes = &tree.0[&Path::new("share/ascend").join(ops_info_name(soc))].bytes;
            // Every leaf is a string, and every tensor has an entry for each combination.
            let info: BTreeMap<String, BTreeMap<String, BTreeMap<String, String>>> =
                serde_json::from_slice(bytes).unwrap();
            for (name, fields) in &info {
                let lists =
                    fields.values().flat_map(|field| ["dtype", "format"].map(|key| field.get(key))).flatten();
                let lengths: BTreeSet<_> = lists.map(|list| list.split(',').count()).collect();
                assert!(
                    name.starts_with("Ow") && fields.contains_key("output0") && lengths.len() == 1,
                    "{name}"
                );
            }
            let dtypes = |name| info.get(name).map(|fields| fields["input0"]["dtype"].as_str());
            assert_eq!(
                [dtypes("OwRmsNorm"), dtypes("OwLinear"), dtypes("OwSample")],
                [Some(rms_norm), linear, None]
            );
            assert!(
                dtypes("OwPagedAttention").is_some() == linear.is_some() && dtypes("OwWriteCache").is_some()
            );
        }
    }

    #[test]
    fn no_header_has_a_name_of_canns_or_declares_one() {
        let (mut catalog, mut tree) = (Catalog::read(workspace_root()).unwrap(), Tree::default());
        catalog.operators.retain(|operator| operator.entry_point.is_none());
        tree.headers("ffi/runtime/include", opwright_codegen::c::headers(&catalog)).unwrap();
        leave_out_stand_ins(&mut tree).unwrap();
        let mut all = String::new();
        for (path, header) in &tree.0 {
            let path = path.strip_prefix(crate::tree::INCLUDE).unwrap().to_str().unwrap();
            assert!(
                ["opwright", "aclnnop/aclnn_ow_", "aclnnop/ow_"].iter().any(|start| path.starts_with(start)),
                "{path}"
            );
            all += str::from_utf8(&header.bytes).unwrap();
        }
        assert!(
            all.contains("owTensor* owCreateTensor(") && all.contains("const char* owGetRecentErrMsg(void);")
        );
        assert!(all.contains("aclnnStatus owSynchronizeStream(aclrtStream stream);"));
        for name in ["aclTensor", "aclOpExecutor", "aclCreate", "aclDestroy", "aclrtMalloc(", "aclnn/"] {
            assert!(!all.contains(name), "{name}");
        }
    }

    #[test]
    fn sources_ship_in_the_vendor_layout_with_each_socs_folders_and_nothing_that_cann_loads() {
        const SOURCES: &str = "op_impl/ai_core/tbe/mine_impl/ascendc/";
        for (socs, expected) in [
            ("ascend310p", "arch22"),
            ("ascend910b", "arch22 arch32"),
            ("ascend910_93", "arch22 arch32"),
            ("ascend950", "arch35"),
            ("kirinx90", "arch22 arch32"),
            ("ascend310p,ascend950", "arch22 arch35"),
        ] {
            let paths = paths(&["--jit", "--soc", socs], "add").unwrap();
            let folders: BTreeSet<_> = paths
                .iter()
                .filter_map(|path| path.split('/').find(|part| part.starts_with("arch")))
                .collect();
            assert_eq!(Vec::from_iter(folders).join(" "), expected);
            let others: Vec<_> = paths.iter().filter(|path| !path.starts_with(SOURCES)).cloned().collect();
            assert_eq!(
                others,
                Vec::from_iter(socs.split(',').map(|soc| format!("share/ascend/aic-{soc}-ops-info.json")))
            );
            assert!(
                paths.contains(&format!("{SOURCES}add/norm.asc"))
                    && !paths.iter().any(|path| path.contains("gemm"))
            );
        }
        assert!(
            paths(&["--jit", "--soc=950"], "ffn").unwrap().contains(&format!("{SOURCES}gemm/product.asc"))
        );
    }
}
