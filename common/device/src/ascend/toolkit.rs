//! Finding CANN, and running its compiler.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use opwright_core::npu::Soc;

use super::sources::{Keys, arguments, targets};
use crate::toolchain::Machine;

/// Where its releases have put the compiler.
pub(super) const COMPILERS: [&str; 3] =
    ["bin/bisheng", "tools/bisheng_compiler/bin/bisheng", "compiler/ccec_compiler/bin/bisheng"];
const USUAL_PLACES: [&str; 2] = ["usr/local/Ascend/cann", "usr/local/Ascend/ascend-toolkit/latest"];

/// A CANN toolkit whose compiler and runtime have been found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cann {
    /// Its folder.
    pub root: PathBuf,
    /// Its compiler.
    pub compiler: PathBuf,
}

impl Cann {
    /// The toolkit that `ASCEND_HOME_PATH` names, or else one in a usual place, or else none.
    pub fn find(machine: &Machine) -> Result<Option<Self>, String> {
        let named = machine.variables.get(OsStr::new("ASCEND_HOME_PATH")).filter(|root| !root.is_empty());
        let usual = || USUAL_PLACES.iter().map(|place| machine.root.join(place)).find(|root| root.is_dir());
        let Some(root) = named.map(PathBuf::from).or_else(usual) else { return Ok(None) };
        let root = path::absolute(&root).unwrap_or(root);
        let lacks = |what: &str| {
            format!("{} is no CANN toolkit, as it lacks {what}; set ASCEND_HOME_PATH to one", root.display())
        };
        let compiler = COMPILERS.iter().map(|place| root.join(place)).find(|path| path.is_file());
        let compiler = compiler.ok_or_else(|| lacks(COMPILERS[0]))?;
        if !root.join("lib64/libascendcl.so").is_file() {
            return Err(lacks("lib64/libascendcl.so"));
        }
        Ok(Some(Self { root, compiler }))
    }

    /// Compiles a folder of [`Sources`](super::Sources) into a library within that folder, with the first flag for the
    /// SoC that the compiler takes. Returns its warnings, or else what it said of every attempt.
    pub fn compile(&self, sources: &Path, soc: Soc, keys: Keys) -> Result<String, String> {
        let compiler = self.compiler.display();
        let mut libraries = OsString::from("-L");
        libraries.push(self.root.join("lib64"));
        let mut failures = format!("{compiler} could not compile the kernels for {soc}");
        for target in targets(soc) {
            let mut command = Command::new(&self.compiler);
            command.current_dir(sources).env("ASCEND_HOME_PATH", &self.root);
            command.arg(&target).args(arguments(soc, keys));
            command.arg(&libraries).args(["-lascendcl", "-o", &super::library_name(soc)]);
            let output = command.output().map_err(|error| format!("cannot run {compiler}: {error}"))?;
            let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            if output.status.success() {
                return Ok(said);
            }
            _ = write!(failures, "\nwith {target}:\n{}", said.trim_end());
        }
        Err(failures)
    }
}
