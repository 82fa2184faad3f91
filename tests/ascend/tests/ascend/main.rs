//! The Ascend back end with no NPU: plans for every SoC, and the kernels in the model.

mod attention;
mod bundle;
mod conformance;
mod decoder;
mod indices;
mod plans;
mod planted;
mod shapes;
mod toolkit;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use opwright::ascend::{Card, Soc, Stream};
use opwright::{Call, Result, Tensor, check};
use opwright_ascend_tests::TOOLKIT;
use opwright_codegen::workspace_root;
use opwright_device::ascend::{Cann, Keys, Sources};
use opwright_device::toolchain::Machine;

const WITH_A_CUBE: [Soc; 3] = [Soc::Ascend310p, Soc::Ascend910b, Soc::Ascend950];

fn machine_with(toolkit: &Path) -> Machine {
    Machine { root: "/nonexistent".into(), variables: [("ASCEND_HOME_PATH".into(), toolkit.into())].into() }
}

/// Compiles sources for the model in a new folder of this name.
fn build(name: &str, sources: &Sources, soc: Soc, keys: Keys) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ascend").join(name);
    _ = std::fs::remove_dir_all(&folder);
    sources.write(&folder).unwrap();
    let toolkit = Cann::find(&machine_with(TOOLKIT.as_ref())).unwrap().unwrap();
    toolkit.compile(&folder, soc, keys).unwrap_or_else(|failures| panic!("{failures}"));
    folder
}

fn sources(families: &[&str], soc: Soc) -> Sources {
    Sources::new(workspace_root(), families, &[soc].into(), Keys::ALL).unwrap()
}

/// A stream of a new NPU of this variant, with the kernels in `folder`.
fn open(variant: &str, folder: &Path) -> Result<Stream> {
    opwright_ascend_tests::install(variant).unwrap();
    // SAFETY: the tests have just built whatever is there.
    Stream::on(unsafe { Card::open(Some(0), folder) }?)
}

/// The folder of all the kernels of a SoC, and of those with planted faults.
fn kernels(soc: Soc) -> &'static Path {
    static BUILT: [OnceLock<PathBuf>; Soc::ALL.len()] = [const { OnceLock::new() }; _];
    BUILT[soc as usize].get_or_init(|| {
        let families: BTreeSet<_> = opwright::definitions().map(|definition| definition.family).collect();
        let mut sources = sources(&Vec::from_iter(families), soc);
        let planted = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/ascend/planted.asc");
        sources
            .0
            .get_mut(Path::new("opwright.asc"))
            .unwrap()
            .push_str(&std::fs::read_to_string(planted).unwrap());
        build(soc.name(), &sources, soc, Keys::ALL)
    })
}

fn npu(soc: Soc) -> Stream {
    open(soc.variants()[0].0, kernels(soc)).unwrap()
}

/// Holds a call with tensors in host memory to its reference, in every placement.
#[track_caller]
fn conforms<'a>(npu: &Stream, call: impl Call<'a>) {
    let definition = call.definition();
    // SAFETY: the check only reads the views, and runs on copies.
    let checked = unsafe { call.with_values(|args| check::case_on_npu(npu, definition, args)) };
    if let Err(failure) = checked {
        panic!("{failure}");
    }
}

/// Copies a call's tensors to the NPU, runs it and copies the outputs back.
fn run<'a>(npu: &Stream, call: impl Call<'a>) -> Result<Vec<Tensor>> {
    let definition = call.definition();
    // SAFETY: the views go to this one call.
    unsafe { call.with_values(|args| npu.call_with_copies(definition, args)) }
}
