//! `ops.json`, and the bindings that are written from it.
//!
//! `cargo run -p opwright-codegen` rewrites `ops.json` and every other generated file that is committed.
//! Build scripts and `packaging` use this library, which reads `ops.json` and compiles no kernel.
//!
//! ```
//! use opwright_codegen::{Catalog, c::Symbols, workspace_root};
//!
//! let catalog = Catalog::read(workspace_root())?;
//! assert_eq!(Symbols::of(catalog.find("rms_norm").unwrap()).run, "aclnnOwRmsNorm");
//! # anyhow::Ok(())
//! ```

pub mod c;
pub mod cann;
mod catalog;
pub mod cpp;
pub mod group;
pub mod program;

use std::path::{Path, PathBuf};

pub use catalog::{Catalog, Constant, EntryPoint, Kind, Operator, Output, Param, Tensors};

/// The root of the workspace that this crate was built in.
pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in ffi/codegen")
}

/// The folder of the workspace that has each Ascend SoC's ops-info.
pub const OPS_INFO: &str = "packaging/ops-info";

/// CANN's name for the file of a SoC's ops-info.
pub fn ops_info_name(soc: &str) -> String {
    format!("aic-{soc}-ops-info.json")
}

/// A generated file.
#[derive(Clone, Debug)]
pub struct File {
    /// Where it goes, relative to the folder that its generator names.
    pub path: PathBuf,
    /// What it holds.
    pub text: String,
}

impl File {
    /// A file that holds `text`.
    pub fn new(path: impl Into<PathBuf>, text: impl Into<String>) -> Self {
        Self { path: path.into(), text: text.into() }
    }

    /// Writes it below `folder`, making the folders that it needs.
    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        let path = folder.join(&self.path);
        let written = std::fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| std::fs::write(&path, &self.text));
        anyhow::Context::with_context(written, || format!("cannot write {}", path.display()))
    }
}
