//! Choosing a back end, and finding its toolkit.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use super::backends::{BACKENDS, Backend, Sign};

/// What detection looks at.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The top of the file system.
    pub root: PathBuf,
    /// The environment.
    pub variables: HashMap<OsString, OsString>,
}

/// A back end whose compiler has been found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Toolkit {
    /// Its row of the table.
    pub backend: &'static Backend,
    /// Its folder.
    pub root: PathBuf,
    /// Its compiler.
    pub compiler: PathBuf,
    /// The architecture to compile for, where there is a choice.
    pub architecture: String,
}

impl Machine {
    /// This machine.
    pub fn here() -> Self {
        Self { root: "/".into(), variables: std::env::vars_os().collect() }
    }

    /// The toolkit for `choice`, which is a back end's name, `auto` or `cpu`. `None` stands for the CPU alone.
    pub fn choose(&self, choice: &str) -> Result<Option<Toolkit>, String> {
        let backend = match choice.trim().to_ascii_lowercase().as_str() {
            "cpu" => None,
            "auto" => {
                BACKENDS.iter().find(|backend| backend.signs.iter().any(|&sign| self.shows(backend, sign)))
            }
            name => Some(BACKENDS.iter().find(|backend| backend.name == name).ok_or_else(|| {
                let names: Vec<_> = BACKENDS.iter().map(|backend| backend.name).collect();
                format!("expected one back end of auto, cpu, {}, got {choice:?}", names.join(", "))
            })?),
        };
        backend.map(|backend| self.toolkit(backend)).transpose()
    }

    fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    fn shows(&self, backend: &Backend, sign: Sign) -> bool {
        let entries = |folder| fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        match sign {
            Sign::Variable => backend.variables.iter().any(|name| self.variable(name).is_some()),
            Sign::Compiler => compiler_in(backend, &self.path(backend.default_root)).is_some(),
            Sign::DeviceFile(start) => {
                entries("/dev").any(|entry| entry.file_name().to_string_lossy().starts_with(start))
            }
            Sign::PciVendor(vendor) => entries("/sys/bus/pci/devices").any(|entry| {
                fs::read_to_string(entry.path().join("vendor")).is_ok_and(|text| text.trim() == vendor)
            }),
        }
    }

    fn toolkit(&self, backend: &'static Backend) -> Result<Toolkit, String> {
        let name = backend.name;
        if backend.compilers.is_empty() {
            return Err(format!("the back end {name} has no kernels yet; choose the back end cpu"));
        }
        let named = backend.variables.iter().find_map(|name| self.variable(name));
        let root = named.map_or_else(|| self.path(backend.default_root), PathBuf::from);
        let compiler = compiler_in(backend, &root).ok_or_else(|| {
            let places: Vec<_> = backend.compilers.iter().map(|place| root.join(place).display().to_string()).collect();
            let (places, variable) = (places.join(" or "), backend.variables[0]);
            format!("the back end {name} needs its toolkit, and there is no {places}; set {variable} to its folder")
        })?;
        let architecture = backend.architecture.map_or(String::new(), |[variable, default]| {
            self.variable(variable)
                .map_or(default.into(), |value| value.to_string_lossy().trim().to_ascii_lowercase())
        });
        Ok(Toolkit { backend, root, compiler, architecture })
    }
}

fn compiler_in(backend: &Backend, root: &Path) -> Option<PathBuf> {
    backend.compilers.iter().map(|place| root.join(place)).find(|path| path.is_file())
}
