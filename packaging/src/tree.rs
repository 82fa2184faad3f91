//! What is installed, and where.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use opwright_codegen::{Catalog, c, cpp, workspace_root};
use opwright_installer::{
    Entry, INSTALLER, MANIFEST, Manifest, OPERATOR_LIBRARY, RUNTIME_LIBRARY, files_in, sha256,
};

use crate::build::Products;
use crate::options::{Glibc, Options};

pub const INCLUDE: &str = "op_api/include";

/// Files in memory, in the order of their paths.
#[derive(Default)]
pub struct Tree(pub BTreeMap<PathBuf, Content>);

pub struct Content {
    pub bytes: Vec<u8>,
    pub executable: bool,
}

impl Tree {
    pub fn data(&mut self, path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>) {
        self.0.insert(path.into(), Content { bytes: bytes.into(), executable: false });
    }

    pub fn program(&mut self, path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>) {
        self.0.insert(path.into(), Content { bytes: bytes.into(), executable: true });
    }

    /// Adds the headers in a folder of the workspace, and some generated ones.
    pub fn headers(&mut self, folder: &str, generated: Vec<opwright_codegen::File>) -> Result<()> {
        let folder = workspace_root().join(folder);
        let is_header = |path: &PathBuf| path.extension().is_some_and(|end| end == "h" || end == "hpp");
        for path in files_in(&folder)?.into_iter().filter(is_header) {
            self.data(Path::new(INCLUDE).join(&path), fs::read(folder.join(&path))?);
        }
        generated.into_iter().for_each(|file| self.data(Path::new(INCLUDE).join(file.path), file.text));
        Ok(())
    }
}

/// No file holds the tree's own path, so it can be moved.
pub fn lay_out(
    products: Products,
    catalog: &Catalog,
    options: &Options,
    glibc: Glibc,
    backend: &str,
    kernels: Tree,
) -> Result<Tree> {
    let mut tree = kernels;
    tree.data("version.info", version_info(catalog, options, glibc, backend));
    tree.data("share/ops.json", catalog.to_json());
    tree.data("share/NOTICE", include_str!("../../NOTICE"));
    tree.data("op_api/lib/libopwright.a", products.archive);
    tree.headers("ffi/runtime/include", c::headers(catalog))?;
    if let Some([bridge, cxx]) = products.bridge {
        tree.headers("ffi/cpp/include", cpp::headers(catalog))?;
        tree.data(format!("{INCLUDE}/opwright/detail/bridge.h"), bridge);
        tree.data(format!("{INCLUDE}/opwright/detail/cxx.h"), cxx);
    }
    for (path, template) in [
        ("share/pkgconfig/opwright.pc", include_str!("../tree/opwright.pc")),
        ("share/pkgconfig/opwright-static.pc", include_str!("../tree/opwright-static.pc")),
        ("share/cmake/opwright/opwrightConfig.cmake", include_str!("../tree/opwrightConfig.cmake")),
        (
            "share/cmake/opwright/opwrightConfigVersion.cmake",
            include_str!("../tree/opwrightConfigVersion.cmake"),
        ),
    ] {
        tree.data(path, template.replace("@VERSION@", &options.version.to_string()));
    }
    if !options.static_only {
        tree.program(OPERATOR_LIBRARY, products.operators);
        tree.program(RUNTIME_LIBRARY, products.runtime);
        tree.data("op_api/lib/libopwright.so", include_str!("../tree/libopwright.ld"));
        tree.program("bin/opwright", products.command);
        tree.data("bin/set_env.bash", include_str!("../tree/set_env.bash"));
        tree.program(INSTALLER, products.installer);
        tree.program("scripts/uninstall.sh", include_str!("../tree/uninstall.sh"));
    }
    if !options.soc.is_empty() {
        crate::ascend::leave_out_stand_ins(&mut tree)?;
    }
    let manifest = manifest(&tree, catalog, options).to_json()?;
    tree.data(MANIFEST, manifest);
    Ok(tree)
}

/// For `install.sh`, `--info` and people.
fn version_info(catalog: &Catalog, options: &Options, glibc: Glibc, backend: &str) -> String {
    let fields = [
        ("vendor", options.vendor_name.clone()),
        ("version", options.version.to_string()),
        ("opwright", env!("CARGO_PKG_VERSION").into()),
        ("arch", options.target.arch().into()),
        ("glibc", glibc.to_string()),
        ("backend", backend.into()),
        ("build", if options.debug { "debug" } else { "release" }.into()),
        ("operators", crate::select::names(catalog).join(",")),
    ];
    fields.map(|(key, value)| format!("{key}={value}\n")).concat()
}

fn manifest(tree: &Tree, catalog: &Catalog, options: &Options) -> Manifest {
    let entry = |content: &Content| Entry { sha256: sha256(&content.bytes), executable: content.executable };
    Manifest {
        format: Manifest::FORMAT,
        vendor: options.vendor_name.clone(),
        version: options.version.clone(),
        operators: catalog.operators.iter().map(|op| (op.name.clone(), c::Symbols::of(op).all())).collect(),
        files: tree.0.iter().map(|(path, content)| (path.clone(), entry(content))).collect(),
    }
}
