//! Making bundles, running commands, and places to install in.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use opwright_codegen::workspace_root;
use opwright_installer::{Manifest, sha256};
use tempfile::TempDir;

/// Every operator.
pub static FULL: LazyLock<PathBuf> = LazyLock::new(|| package("full", &[]));
/// The add family, which builds quickly, in two versions.
pub static OLD: LazyLock<PathBuf> = LazyLock::new(|| package("old", &["--ops=add", "--version=1.9.0"]));
pub static NEW: LazyLock<PathBuf> = LazyLock::new(|| package("new", &["--ops=add/add", "--version=1.10.0"]));

/// A folder under `target` that lasts between runs.
pub fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// A command that no CANN toolkit or installed opwright of this machine reaches.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for name in
        ["ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH"]
    {
        command.env_remove(name);
    }
    command
}

pub fn find_program(name: &str) -> PathBuf {
    let found = env::split_paths(&env::var_os("PATH").unwrap())
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not on the PATH"))
}

pub const RUN_PACKAGING: [&str; 5] = ["run", "--quiet", "--package", "packaging", "--"];

pub fn packaging() -> Command {
    let mut cargo = command(env!("CARGO"));
    cargo.current_dir(workspace_root()).args(RUN_PACKAGING);
    cargo
}

pub fn package(name: &str, args: &[&str]) -> PathBuf {
    packaging().args(args).arg("--out").arg(kept(name)).ok().trim_end().into()
}

pub trait Run {
    /// Asserts that it succeeds, and returns its standard output.
    fn ok(&mut self) -> String;
    /// Asserts that it fails with this text on its standard error, and returns its status.
    fn fails(&mut self, text: &str) -> i32;
    /// Asserts that it fails with one line on its standard error, and returns what follows "error: ".
    fn only_error(&mut self) -> String;
}

impl Run for Command {
    #[track_caller]
    fn ok(&mut self) -> String {
        let (succeeded, out, err) = texts(&self.output().unwrap());
        assert!(succeeded, "{self:?} failed:\n{out}{err}");
        out
    }

    #[track_caller]
    fn fails(&mut self, text: &str) -> i32 {
        let output = self.output().unwrap();
        let (succeeded, out, err) = texts(&output);
        let as_expected = !succeeded && err.contains(text) && !out.contains("SUCCESS");
        assert!(as_expected, "{self:?} was to fail with {text:?}:\n{out}{err}");
        output.status.code().unwrap()
    }

    #[track_caller]
    fn only_error(&mut self) -> String {
        let (succeeded, out, err) = texts(&self.output().unwrap());
        let message = err.strip_prefix("error: ").filter(|_| !succeeded && err.lines().count() == 1);
        message
            .unwrap_or_else(|| panic!("{self:?} was to fail with one message:\n{out}{err}"))
            .trim_end()
            .into()
    }
}

pub fn texts(output: &Output) -> (bool, String, String) {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.success(), text(&output.stdout), text(&output.stderr))
}

/// A folder outside the checkout, with `tmp` for unpacking and `root` to install in.
pub struct Site {
    folder: TempDir,
    pub root: PathBuf,
}

impl Site {
    pub fn new() -> Self {
        Self::with_root("root")
    }

    pub fn with_root(name: impl AsRef<Path>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("tmp")).unwrap();
        Self { root: folder.path().join(name), folder }
    }

    pub fn with(bundle: &Path) -> Self {
        let site = Self::new();
        assert_eq!(site.install(bundle).ok().lines().last(), Some("SUCCESS"));
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn tree(&self) -> PathBuf {
        self.root.join("vendors/opwright")
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command(program);
        command.current_dir(&self.folder).env("TMPDIR", self.path("tmp")).env("HOME", self.path("home"));
        command
    }

    pub fn sh(&self, script: &Path) -> Command {
        let mut sh = self.command("sh");
        sh.arg(script);
        sh
    }

    pub fn install(&self, bundle: &Path) -> Command {
        let mut sh = self.sh(bundle);
        sh.arg("--install-path").arg(&self.root);
        sh
    }

    pub fn uninstall(&self) -> Command {
        self.command(self.tree().join("scripts/uninstall.sh"))
    }

    pub fn opwright(&self, subcommand: &str) -> Command {
        let mut opwright = self.command(self.tree().join("bin/opwright"));
        opwright.arg(subcommand);
        opwright
    }

    /// Asserts that the installed tree is whole, and returns its version.
    #[track_caller]
    pub fn whole_version(&self) -> String {
        let report = self.opwright("verify").ok();
        assert!(!report.contains("not part of"), "{report}");
        Manifest::read(&self.tree()).unwrap().version.to_string()
    }

    /// Asserts that `action` changes nothing in the site.
    #[track_caller]
    pub fn unchanged_by<T>(&self, action: impl FnOnce() -> T) -> T {
        let before = snapshot(self.folder.path());
        let result = action();
        assert_eq!(snapshot(self.folder.path()), before);
        result
    }

    /// Compiles a file, by default in `tests/clients`, with the flags that pkg-config gives, and returns the program.
    pub fn compile(&self, compiler: &[&str], client: &str, tree: &Path, pkg_config: &[&str]) -> PathBuf {
        let mut query = self.command("pkg-config");
        query
            .env("PKG_CONFIG_PATH", tree.join("share/pkgconfig"))
            .args(["--cflags", "--libs"])
            .args(pkg_config);
        let mut cc = self.command(compiler[0]);
        cc.args(&compiler[1..]).args(["-Wall", "-Wextra", "-Werror", "-pedantic", "-o", "client"]);
        cc.arg(clients().join(client)).args(query.ok().split_whitespace()).args(["-lm", "-lpthread"]).ok();
        self.path("client")
    }
}

pub fn clients() -> PathBuf {
    workspace_root().join("tests/clients")
}

/// The mode, the owner and any contents of everything in a folder.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, (u32, u32, Option<String>)> {
    let describe = |entry: walkdir::Result<walkdir::DirEntry>| {
        let entry = entry.unwrap();
        let (metadata, hash) =
            (entry.metadata().unwrap(), fs::read(entry.path()).ok().map(|bytes| sha256(&bytes)));
        (entry.path().strip_prefix(folder).unwrap().into(), (metadata.mode() & 0o7777, metadata.uid(), hash))
    };
    walkdir::WalkDir::new(folder).into_iter().map(describe).collect()
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Also makes its folders.
pub fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// The dynamic symbols that a library defines.
pub fn exports(library: &Path) -> BTreeSet<String> {
    let listing = command("nm").args(["--dynamic", "--defined-only", "--just-symbols"]).arg(library).ok();
    listing.lines().map(String::from).collect()
}

/// Asserts that an operator library has the functions of programs, and returns its other symbols.
pub fn operator_exports(library: &Path) -> BTreeSet<String> {
    let mut symbols = exports(library);
    assert!(opwright_codegen::program::SYMBOLS.iter().all(|&symbol| symbols.remove(symbol)));
    symbols
}
