//! Rewrites the generated files that are committed.
//!
//! ```sh
//! cargo run -p opwright-codegen
//! ```

mod ascend;
mod coverage;
mod describe;
mod python;
mod reference;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use opwright_codegen::{Catalog, File, workspace_root};

/// Each returns files whose paths start at the root of the workspace.
const GENERATORS: &[fn(&Catalog) -> Vec<File>] = &[ops_json, reference::files, python::files, ascend::files];

/// Folders that hold generated files alone, so that anything else in them is left from an old operator.
const GENERATED_FOLDERS: &[&str] = &[reference::FOLDER, opwright_codegen::OPS_INFO];

fn ops_json(catalog: &Catalog) -> Vec<File> {
    vec![File::new(Catalog::PATH, catalog.to_json())]
}

/// How the files under a root differ from what the definitions give.
struct Changes {
    stale: Vec<File>,
    left_over: Vec<PathBuf>,
}

impl Changes {
    fn under(root: &Path) -> Result<Self> {
        let catalog = describe::catalog()?;
        let mut files: Vec<File> = GENERATORS.iter().flat_map(|generate| generate(&catalog)).collect();
        files.push(coverage::page(root, &catalog)?);
        let mut left_over = Vec::new();
        for folder in GENERATED_FOLDERS.iter().filter(|folder| root.join(folder).exists()) {
            for entry in fs::read_dir(root.join(folder))? {
                left_over.push(Path::new(folder).join(entry?.file_name()));
            }
        }
        left_over.retain(|path| files.iter().all(|file| file.path != *path));
        files.retain(|file| !fs::read_to_string(root.join(&file.path)).is_ok_and(|text| text == file.text));
        Ok(Self { stale: files, left_over })
    }
}

fn main() -> Result<()> {
    ensure!(std::env::args_os().len() == 1, "opwright-codegen takes no arguments");
    let root = workspace_root();
    let changes = Changes::under(root)?;
    for file in changes.stale {
        file.write(root)?;
        println!("wrote {}", file.path.display());
    }
    for path in changes.left_over {
        fs::remove_file(root.join(&path)).with_context(|| format!("cannot remove {}", path.display()))?;
        println!("removed {}", path.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn committed_files_are_current() {
        let Changes { stale, left_over } = Changes::under(workspace_root()).unwrap();
        let paths: Vec<_> = stale.into_iter().map(|file| file.path).chain(left_over).collect();
        assert!(paths.is_empty(), "run `cargo run -p opwright-codegen`: {paths:?} are stale");
    }

    #[test]
    fn ops_json_loses_nothing_and_refuses_a_later_format() {
        let mut catalog = describe::catalog().unwrap();
        assert_eq!(Catalog::parse(&catalog.to_json()).unwrap(), catalog);
        catalog.format += 1;
        assert!(Catalog::parse(&catalog.to_json()).unwrap_err().to_string().contains("format 2"));
    }
}
