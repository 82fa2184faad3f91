//! Driving cargo, and reading what it made.

use std::collections::HashMap;
use std::env;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Message, MetadataCommand};
use opwright_codegen::{Catalog, workspace_root};

use crate::options::Options;

const PACKAGES: [&str; 5] =
    ["opwright-aclnn", "opwright-cli", "opwright-cpp", "opwright-installer", "opwright-runtime"];

/// The contents of the files that were built.
pub struct Products {
    pub operators: Vec<u8>,
    pub runtime: Vec<u8>,
    pub archive: Vec<u8>,
    pub command: Vec<u8>,
    pub installer: Vec<u8>,
    /// The two headers that `cxx` writes, unless the bridge was left out.
    pub bridge: Option<[Vec<u8>; 2]>,
}

/// A target folder of its own, as its features and flags would otherwise undo a developer's build.
pub fn folder() -> Result<PathBuf> {
    let metadata = MetadataCommand::new().current_dir(workspace_root()).no_deps().exec()?;
    let folder = metadata.target_directory.into_std_path_buf().join("packaging");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

pub fn build(catalog: &Catalog, options: &Options, backend: &str) -> Result<Products> {
    let folder = folder()?;
    // Cargo's own lock ends before the products are read, and another selection has the same file names.
    let lock = File::open(&folder)?;
    if lock.try_lock().is_err() {
        eprintln!("Waiting for another run of packaging");
        lock.lock()?;
    }

    let mut cargo = cargo(catalog, options, backend, &folder)?
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run cargo")?;
    let (mut made, mut generated) = (HashMap::new(), None);
    for message in Message::parse_stream(BufReader::new(cargo.stdout.take().context("cargo has no output")?))
    {
        match message? {
            Message::CompilerArtifact(artifact) => {
                let named =
                    |path: cargo_metadata::camino::Utf8PathBuf| Some((path.file_name()?.to_owned(), path));
                made.extend(artifact.filenames.into_iter().filter_map(named));
            }
            Message::BuildScriptExecuted(script)
                if script.linked_libs.iter().any(|lib| lib.as_str().ends_with("=opwright_bridge")) =>
            {
                generated = Some(script.out_dir.into_std_path_buf().join("cxxbridge/include"));
            }
            _ => {}
        }
    }
    ensure!(cargo.wait()?.success(), "the build failed{}", requirements(options));

    let path = |name: &str| {
        made.get(name).map(|path| path.as_std_path()).with_context(|| format!("cargo made no {name}"))
    };
    let headers = |folder: PathBuf| {
        anyhow::Ok([read(&folder.join("opwright-cpp/src/bridge.rs.h"))?, read(&folder.join("rust/cxx.h"))?])
    };
    Ok(Products {
        operators: read(path("libcust_opapi.so")?)?,
        runtime: read(path("libopwright_runtime.so")?)?,
        archive: slim(path("libopwright_cpp.a")?, options, &folder)?,
        command: read(path("opwright")?)?,
        installer: read(path("opwright-installer")?)?,
        bridge: generated.map(headers).transpose()?,
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn cargo(catalog: &Catalog, options: &Options, backend: &str, folder: &Path) -> Result<Command> {
    let triple = options.target.triple();
    let mut features: Vec<_> =
        catalog.families().iter().map(|family| format!("opwright-cli/{family}")).collect();
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    if let Some(glibc) = options.glibc {
        // No bridge: zig would build it against libc++, which programs from g++ do not link.
        cargo.args(["zigbuild", "--target", &format!("{triple}.{glibc}")]);
        cargo.arg("--target-dir").arg(folder.join(format!("glibc-{glibc}")));
    } else {
        let own = if options.soc.is_empty() {
            "opwright-cpp/bridge"
        } else {
            "opwright-aclnn/ascend,opwright-runtime/ascend"
        };
        features.push(own.into());
        cargo.args(["build", "--target", &triple, "--target-dir"]).arg(folder);
        let linker = format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase().replace('-', "_"));
        if options.target.arch() != env::consts::ARCH && env::var_os(&linker).is_none() {
            cargo.env(linker, options.target.tool("gcc"));
        }
    }
    if backend != "cpu" && options.soc.is_empty() {
        features.push("opwright-cli/cuda".into());
        cargo.env("OPWRIGHT_BACKEND", backend);
    }
    if options.debug {
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "true").env("CARGO_INCREMENTAL", "0");
    } else {
        cargo.arg("--release").env("CARGO_PROFILE_RELEASE_STRIP", "true");
    }
    cargo.args(["--locked", "--no-default-features", "--features", &features.join(",")]);
    cargo.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
    cargo.arg("--message-format=json-render-diagnostics").current_dir(workspace_root());
    cargo.env("OPWRIGHT_OPS", crate::select::names(catalog).join(","));

    // These replace the caller's flags, where a `target-cpu=native` would tie the bundle to this machine.
    // They keep this machine's paths out of it, so that any checkout gives the same bytes.
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let home = home.context("cannot find cargo's home; set CARGO_HOME")?;
    let maps = [(&*home, "cargo"), (workspace_root(), "opwright"), (folder, "target")];
    let maps = maps.map(|(from, to)| format!("{}={to}", from.display()));
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        maps.each_ref().map(|map| format!("--remap-path-prefix={map}")).join("\x1f"),
    );
    let quoted = maps.map(|map| format!("'-ffile-prefix-map={}'", map.replace('\'', r"'\''")));
    cargo.env("CXXFLAGS", quoted.join(" ")).env("CC_SHELL_ESCAPED_FLAGS", "1");
    // What `cargo run` set for this program would make build scripts that watch it run again.
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CARGO_PKG_")) {
        cargo.env_remove(name);
    }
    Ok(cargo)
}

fn requirements(options: &Options) -> String {
    if options.glibc.is_some() {
        "; --glibc needs zig and cargo-zigbuild".into()
    } else if options.target.arch() != env::consts::ARCH {
        format!(
            "; --target needs Rust's {} target and {}",
            options.target.triple(),
            options.target.tool("g++")
        )
    } else {
        String::new()
    }
}

/// Most of a Rust static library is the standard library's bitcode and debug information.
fn slim(archive: &Path, options: &Options, folder: &Path) -> Result<Vec<u8>> {
    let (slim, tool) = (folder.join("libopwright.a"), options.target.tool("objcopy"));
    let mut objcopy = Command::new(&tool);
    objcopy.args([
        "--enable-deterministic-archives",
        "--remove-section=.llvmbc",
        "--remove-section=.llvmcmd",
    ]);
    objcopy.args((!options.debug).then_some("--strip-debug")).arg(archive).arg(&slim);
    ensure!(objcopy.status().with_context(|| format!("cannot run {tool}"))?.success(), "{objcopy:?} failed");
    read(&slim)
}
