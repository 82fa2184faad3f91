//! A copy of the workspace: its bundle, and what a new operator in it reaches.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use opwright_codegen::{Catalog, workspace_root};
use opwright_installer::OPERATOR_LIBRARY;

use crate::support::{OLD, RUN_PACKAGING, Run, Site, clients, command, kept, operator_exports, snapshot};

/// It stays in one place, with its own target folder beside it, so that later runs build little.
struct Copy {
    root: PathBuf,
    _in_use: MutexGuard<'static, ()>,
}

impl Copy {
    fn new() -> Self {
        static IN_USE: Mutex<()> = Mutex::new(());
        let copy = Self {
            root: kept("copy/source"),
            _in_use: IN_USE.lock().unwrap_or_else(PoisonError::into_inner),
        };
        let sources =
            command("git").current_dir(workspace_root()).args(["ls-files", "-co", "--exclude-standard"]).ok();
        let sources: Vec<_> =
            sources.lines().map(Path::new).filter(|path| workspace_root().join(path).exists()).collect();
        for entry in walkdir::WalkDir::new(&copy.root).contents_first(true).into_iter().flatten() {
            if !sources.contains(&entry.path().strip_prefix(&copy.root).unwrap()) {
                _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir(entry.path()));
            }
        }
        for (from, to) in sources.iter().map(|path| (workspace_root().join(path), copy.root.join(path))) {
            if fs::read(&to).ok() != fs::read(&from).ok() {
                fs::create_dir_all(to.parent().unwrap()).and_then(|()| fs::copy(from, to)).unwrap();
            }
        }
        copy
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = command(program);
        command.current_dir(&self.root).env("CARGO_TARGET_DIR", kept("copy/target"));
        // No kernel runs from the development build here.
        command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_INCREMENTAL", "0");
        command
    }

    fn new_operator(&self, name: &str) -> Command {
        let mut script = self.command(self.root.join("scripts/new_operator.py"));
        script.arg(name);
        script
    }

    fn packaging(&self, args: &[&str]) -> Command {
        let mut cargo = self.command(env!("CARGO"));
        cargo.args(RUN_PACKAGING).args(args).arg("--out").arg(kept("copy/dist"));
        cargo
    }
}

#[test]
fn another_checkout_gives_the_same_bytes() {
    let bundle = Copy::new().packaging(&["--ops=add", "--version=1.9.0"]).ok();
    assert!(fs::read(bundle.trim_end()).unwrap() == fs::read(&*OLD).unwrap());
}

#[test]
fn a_new_operator_reaches_every_language_and_a_bundle() {
    let copy = Copy::new();
    copy.new_operator("add/times").ok();
    copy.new_operator("Trial/Every-Kind").ok();
    copy.command(env!("CARGO")).args(["fmt", "--all", "--check"]).ok();
    copy.command(env!("CARGO")).args(["clippy", "-p", "add", "-p", "trial", "--", "-D", "warnings"]).ok();
    let catalog = Catalog::read(&copy.root).unwrap();
    for (family, name) in [("add", "times"), ("trial", "every_kind")] {
        assert_eq!(catalog.find(name).unwrap().family, family);
        assert!(copy.root.join(format!("docs/operators/{name}.md")).exists());
        copy.command("grep").args(["-r", "--include=*.pyi", &format!("def {name}("), "ffi/python"]).ok();
    }

    fs::copy(clients().join("every_kind.rs"), copy.root.join("ops/trial/src/host/every_kind.rs")).unwrap();
    copy.command(env!("CARGO")).args(["run", "--package", "opwright-codegen"]).ok();
    // Packaging runs `opwright check`, so `times` also agrees with its reference.
    let site = Site::with(Path::new(copy.packaging(&["--ops=times,trial"]).ok().trim_end()));
    assert_eq!(operator_exports(&site.tree().join(OPERATOR_LIBRARY)).len(), 6);
    for (compiler, client, package) in
        [("cc", "scaffold.c", "opwright"), ("c++", "scaffold.cpp", "opwright-static")]
    {
        assert_eq!(
            site.command(site.compile(&[compiler], client, &site.tree(), &[package])).ok(),
            "passed\n"
        );
    }

    let host = copy.root.join("ops/add/src/host/times.rs");
    fs::write(
        &host,
        fs::read_to_string(&host).unwrap().replace("required {", "experimental: true, required {"),
    )
    .unwrap();
    copy.command(env!("CARGO")).args(["run", "--package", "opwright-codegen"]).ok();
    assert!(!copy.packaging(&["--list", "--ops=add"]).ok().contains("times"));
    assert!(copy.packaging(&["--list", "--ops=add", "--experimental"]).ok().contains("times"));
}

#[test]
fn a_refused_operator_changes_nothing() {
    let copy = Copy::new();
    let before = snapshot(&copy.root);
    for (name, text) in [
        ("times", "FAMILY/NAME"),
        ("add/2x", "snake case"),
        ("add/a b", "snake case"),
        ("add/delete", "reserved"),
        ("gmm/rmsnorm", "has the operator rms_norm"),
        ("half/times", "crate named half"),
        ("moe/sort", "exists already"),
        // Its type would be `Layout`, which only the compiler notices.
        ("trial/layout", "nothing was changed"),
    ] {
        copy.new_operator(name).fails(text);
        assert!(snapshot(&copy.root) == before, "{name}");
    }
}
