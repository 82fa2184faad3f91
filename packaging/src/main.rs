//! Selects operators, builds them, lays out a tree, verifies it and wraps it in one file.
//!
//! ```sh
//! cargo run -p packaging -- --ops ffn,rope
//! sh dist/*.run --install-path="$HOME/opt"
//! ```

mod ascend;
mod build;
mod bundle;
mod elf;
mod options;
mod select;
mod tree;

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use opwright_codegen::{Catalog, Operator, workspace_root};
use opwright_device::toolchain::Machine;

use crate::ascend::Request;
use crate::options::Options;
use crate::tree::Tree;

fn main() -> ExitCode {
    let Err(error) = package(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn package(options: &Options) -> Result<()> {
    let mut catalog = select::select(Catalog::read(workspace_root())?, &options.ops, options.experimental)?;
    // Beside a real CANN, these would replace its own operators.
    catalog.operators.retain(|operator| options.soc.is_empty() || operator.entry_point.is_none());
    if options.list {
        let width = catalog.operators.iter().map(|operator| operator.name.len()).max().unwrap_or(0);
        for Operator { family, name, summary, .. } in &catalog.operators {
            writeln!(std::io::stdout(), "{family:<13} {name:<width$} {summary}")?;
        }
        return Ok(());
    }
    let request = Request::new(options, &Machine::here())?;
    let backend = &match &request {
        Request::Kernels(kernels) => kernels.names(),
        _ => options.toolkit()?.map_or("cpu", |toolkit| toolkit.backend.name).into(),
    };
    let out = options.out.clone().unwrap_or_else(|| workspace_root().join("dist"));
    let unwritable = || format!("cannot write in {}", out.display());
    // Found out now, as the build takes minutes.
    fs::create_dir_all(&out).and_then(|()| tempfile::tempfile_in(&out)).with_context(unwritable)?;
    // It gets its name only once it has passed every check.
    let stage = |bytes: &[u8]| {
        let staged =
            tempfile::NamedTempFile::new_in(&out).and_then(|mut file| file.write_all(bytes).map(|()| file));
        staged.with_context(unwritable)
    };
    let kernels = match request {
        Request::None => Tree::default(),
        Request::Kernels(kernels) => kernels.files(&catalog, &options.vendor_name)?,
        Request::Empty(soc) => {
            eprintln!("warning: the SoC {soc:?} is not known, so the package is empty");
            return publish(stage(&bundle::empty(options)?)?, &out, options);
        }
    };

    eprintln!(
        "[1/4] Building {} for {} and the back end {backend}",
        select::names(&catalog).join(", "),
        options.target.triple()
    );
    let mut products = build::build(&catalog, options, backend)?;
    if !options.soc.is_empty() {
        products.runtime = ascend::link_runtime(&products.archive, options)?;
    }
    eprintln!("[2/4] Checking the symbols");
    let glibc = elf::check(&products, &catalog, options)?;
    eprintln!("[3/4] Compressing");
    let tree = tree::lay_out(products, &catalog, options, glibc, backend, kernels)?;
    let bytes = if options.static_only {
        bundle::tarball(&tree, options)
    } else {
        bundle::installer(&tree, include_str!("../install.sh"), options)
    }?;
    let file = stage(&bytes)?;

    if options.static_only || options.target.arch() != std::env::consts::ARCH {
        eprintln!("[4/4] Nothing was run: the symbols were checked from the files alone");
    } else {
        eprintln!("[4/4] Installing in a scratch folder, and running `opwright check` there");
        try_out(file.path(), &options.vendor_name)?;
    }
    publish(file, &out, options)
}

fn publish(file: tempfile::NamedTempFile, out: &Path, options: &Options) -> Result<()> {
    let path = out.join(options.file_name());
    let mode = if options.static_only { 0o644 } else { 0o755 };
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
    println!("{}", path.display());
    Ok(())
}

/// The installer loads the library with `RTLD_NOW` and resolves every operator's symbols.
fn try_out(bundle: &Path, vendor: &str) -> Result<()> {
    // Not in the temporary folder, from which programs may be forbidden to run.
    let scratch = tempfile::tempdir_in(build::folder()?)?;
    let mut install = Command::new("sh");
    install.arg("--").arg(bundle).args(["--quiet", "--install-path"]).arg(scratch.path());
    let mut check = Command::new(scratch.path().join("vendors").join(vendor).join("bin/opwright"));
    check.arg("check");
    for mut command in [install, check] {
        let status =
            command.stdout(std::io::stderr()).status().with_context(|| format!("cannot run {command:?}"))?;
        ensure!(status.success(), "the bundle was not written, as {command:?} failed");
    }
    Ok(())
}
