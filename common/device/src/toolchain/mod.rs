//! Compiling kernels: for a vendor's GPUs in a build script, or for the emulator in a test.
//!
//! A crate keeps its `.cu` files in one folder with a `params.rs`, which they include as `<CRATE.h>`.

mod backends;
mod detect;
mod header;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

pub use backends::{BACKENDS, Backend, Sign};
pub use detect::{Machine, Toolkit};
pub use header::header;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The folder of this crate, which holds the headers that all kernels share.
const HOME: &str = env!("CARGO_MANIFEST_DIR");

impl Toolkit {
    /// The command that compiles one source, but for the folder of its generated header.
    pub fn compile(&self, source: &Path, object: &Path) -> Command {
        let (backend, root) = (self.backend, self.root.to_string_lossy());
        let warp = backend.warps.iter().find(|(name, _)| name.is_empty() || *name == self.architecture);
        let mut command = Command::new(&self.compiler);
        command.args(
            backend
                .flags
                .iter()
                .map(|flag| flag.replace("{arch}", &self.architecture).replace("{root}", &root)),
        );
        command.args(definitions(backend.api, warp.map_or(32, |warp| warp.1)));
        // Hygon's compiler is a wrapper that finds the real one by this.
        command.env("CUDA_PATH", self.compiler.ancestors().nth(2).unwrap_or(&self.root));
        command.args(["-std=c++17", "-O3", "-I"]).arg(Path::new(HOME).join("include"));
        command.arg("-c").arg(source).arg("-o").arg(object);
        command
    }

    /// Tells cargo to link the vendor's runtime library.
    pub fn link_runtime(&self) {
        for folder in self.backend.library_folders {
            println!("cargo::rustc-link-search=native={}", self.root.join(folder).display());
        }
        println!("cargo::rustc-link-lib={}", self.backend.library);
        println!("cargo::rustc-env=OPWRIGHT_LINKED_BACKEND={}", self.backend.name);
    }
}

fn definitions([header, prefix, properties]: [&str; 3], warp: usize) -> [String; 4] {
    [
        format!("-DOW_RUNTIME={header}"),
        format!("-DOW_API={prefix}"),
        format!("-DOW_PROPERTIES={properties}"),
        format!("-DOW_WARP={warp}"),
    ]
}

/// For a build script: compiles the kernels in `folder` for the back end that `OPWRIGHT_BACKEND` names,
/// by default `nvidia`, and links them. It ends the script if that fails.
pub fn build_kernels(folder: &str) -> Toolkit {
    try_build_kernels(Path::new(folder)).unwrap_or_else(|error| {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
        std::process::exit(0)
    })
}

fn try_build_kernels(folder: &Path) -> Result<Toolkit> {
    let variables = BACKENDS.iter().flat_map(|backend| {
        backend.variables.iter().copied().chain(backend.architecture.map(|[name, _]| name))
    });
    for name in variables.chain(["OPWRIGHT_BACKEND", "NVCC_APPEND_FLAGS"]) {
        println!("cargo::rerun-if-env-changed={name}");
    }
    for watched in [folder, &Path::new(HOME).join("include")] {
        println!("cargo::rerun-if-changed={}", watched.display());
    }
    let choice = env::var("OPWRIGHT_BACKEND").unwrap_or("nvidia".into());
    let toolkit =
        Machine::here().choose(&choice)?.ok_or("the feature `cuda` needs a back end other than the CPU")?;
    let (out, name) =
        (PathBuf::from(env::var("OUT_DIR")?), env::var("CARGO_PKG_NAME")?.replace("opwright-", ""));
    let objects = compile_all(&[(&name, folder)], &out, |source, object| toolkit.compile(source, object))?;
    cc::Build::new().objects(objects).try_compile(&format!("opwright_{name}_kernels"))?;
    Ok(toolkit)
}

/// Compiles the kernels of these crates and folders, and this crate's, into a library for
/// `Runtime::load`. With a `warp` of 32 they take NVIDIA's form, and otherwise the portable one.
pub fn build_emulator(crates: &[(&str, &Path)], warp: usize, flags: &[&str], out: &Path) -> Result<PathBuf> {
    let (home, library) = (Path::new(HOME), out.join("libopwright_emulator.so"));
    let compiler = |source: &Path, object: &Path| {
        let mut command = Command::new("c++");
        command.args([
            "-x",
            "c++",
            "-std=c++20",
            "-O1",
            "-g1",
            "-fPIC",
            "-fno-strict-aliasing",
            "-Wall",
            "-Wno-unknown-pragmas",
        ]);
        command.args(definitions(["emulator.h", "emulated", "emulatedDeviceProp"], warp));
        command
            .args((warp == 32).then_some("-DOW_PTX=1"))
            .args(cfg!(target_arch = "x86_64").then_some("-mf16c"));
        command.arg("-I").arg(home.join("emulator")).arg("-I").arg(home.join("include"));
        command.arg("-c").arg(source).arg("-o").arg(object);
        command
    };
    let own = home.join("src/cuda");
    let mut objects = compile_all(&[crates, &[("device", &own)]].concat(), out, |source, object| {
        let mut command = compiler(source, object);
        command.args(flags);
        command
    })?;
    // These stand for the hardware and the vendor's libraries, so no sanitizer looks inside them.
    for name in ["emulator", "hopper", "blas", "nccl"] {
        objects.push(out.join(format!("{name}.o")));
        run(compiler(&home.join(format!("emulator/{name}.cpp")), &objects[objects.len() - 1])
            .args(["-O2", "-fcf-protection=none"]))?;
    }
    run(Command::new("c++").arg("-shared").args(flags).args(objects).arg("-o").arg(&library))?;
    Ok(library)
}

/// Writes the headers into `out`, compiles every source at once, and returns the objects.
fn compile_all(
    crates: &[(&str, &Path)],
    out: &Path,
    compiler: impl Fn(&Path, &Path) -> Command + Sync,
) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(out.join("ow"))?;
    fs::write(out.join("ow/core.h"), header(include_str!("../../../core/src/gpu/params.rs"))?)?;
    let mut jobs = Vec::new();
    for (name, folder) in crates {
        fs::write(out.join(format!("{name}.h")), header(&fs::read_to_string(folder.join("params.rs"))?)?)?;
        for entry in fs::read_dir(folder)? {
            let source = entry?.path();
            if source.extension().is_some_and(|extension| extension == "cu") {
                jobs.push((
                    out.join(format!("{name}_{}.o", source.file_stem().unwrap_or_default().display())),
                    source,
                ));
            }
        }
    }
    jobs.sort();
    thread::scope(|scope| {
        let compile =
            |(object, source): &(PathBuf, PathBuf)| run(compiler(source, object).arg("-I").arg(out));
        let running: Vec<_> = jobs.iter().map(|job| scope.spawn(move || compile(job))).collect();
        running.into_iter().try_for_each(|job| job.join().expect("it only runs a command"))
    })?;
    Ok(jobs.into_iter().map(|(object, _)| object).collect())
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("cannot run {program}: {error}"))?;
    let messages = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{program} failed:\n{messages}").into());
    }
    messages.lines().for_each(|line| println!("cargo::warning={line}"));
    Ok(())
}
