//! The back ends that take CUDA C++: how each is detected, where its toolkit is, and how it compiles.

/// One row of [`BACKENDS`]. In `flags` and `links`, `{root}` is the toolkit and `{arch}` the architecture.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backend {
    /// As `--backend` and `OPWRIGHT_BACKEND` take it.
    pub name: &'static str,
    /// Any of these shows that it is present.
    pub signs: &'static [Sign],
    /// The variables that may name its toolkit. The first that is set decides.
    pub variables: &'static [&'static str],
    /// Where its toolkit is otherwise.
    pub default_root: &'static str,
    /// Where its compiler may be within the toolkit. Empty if we have no kernels for it.
    pub compilers: &'static [&'static str],
    /// What is passed to the compiler.
    pub flags: &'static [&'static str],
    /// The variable that chooses the architecture, and its default.
    pub architecture: Option<[&'static str; 2]>,
    /// The header of its runtime API, the prefix of its names and its type for a device's properties.
    pub api: [&'static str; 3],
    /// Threads in a warp, on the architecture that is named or else on any.
    pub warps: &'static [(&'static str, usize)],
    /// The folders of the toolkit that may hold its runtime library.
    pub library_folders: &'static [&'static str],
    /// That library, as `rustc -l` takes it.
    pub library: &'static str,
}

/// A sign of a back end.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Sign {
    /// One of its variables is set, and not empty.
    Variable,
    /// Its compiler is in the default place.
    Compiler,
    /// A name in `/dev` starts so.
    DeviceFile(&'static str),
    /// A PCI device has this vendor.
    PciVendor(&'static str),
}

const CUDA_API: [&str; 3] = ["cuda_runtime.h", "cuda", "cudaDeviceProp"];

/// Detection takes the first that is present. NVIDIA is last, since others imitate its files.
pub static BACKENDS: &[Backend] = &[
    Backend {
        name: "iluvatar",
        signs: &[Sign::DeviceFile("iluvatar")],
        variables: &["COREX_HOME"],
        default_root: "/usr/local/corex",
        compilers: &["bin/clang++"],
        flags: &["-x", "ivcore", "--cuda-gpu-arch={arch}", "--cuda-path={root}", "-D__ILUVATAR__", "-fPIC"],
        architecture: Some(["ILUVATAR_ARCH", "ivcore20"]),
        api: CUDA_API,
        warps: &[("", 64)],
        library_folders: &["lib64"],
        library: "dylib=cudart",
    },
    Backend {
        name: "hygon",
        signs: &[Sign::Variable, Sign::Compiler],
        variables: &["DTK_ROOT"],
        default_root: "/opt/dtk",
        compilers: &["cuda/cuda/bin/nvcc", "cuda/bin/nvcc"],
        flags: &["-arch={arch}", "-fPIC"],
        architecture: Some(["HYGON_ARCH", "gfx906"]),
        api: CUDA_API,
        warps: &[("", 64)],
        library_folders: &["lib", "cuda/cuda/lib64", "cuda/lib64"],
        library: "dylib=cudart",
    },
    Backend {
        name: "metax",
        signs: &[Sign::Variable, Sign::PciVendor("0x9999")],
        variables: &["MACA_PATH"],
        default_root: "/opt/maca",
        compilers: &["mxgpu_llvm/bin/mxcc"],
        flags: &["-x", "maca", "-I{root}/include", "-fPIC"],
        architecture: None,
        api: ["mcr/mc_runtime.h", "mc", "mcDeviceProp_t"],
        warps: &[("", 64)],
        library_folders: &["lib"],
        library: "dylib=mcruntime",
    },
    Backend {
        name: "moore",
        signs: &[Sign::Variable],
        variables: &["MUSA_ROOT", "MUSA_HOME", "MUSA_PATH"],
        default_root: "/usr/local/musa",
        compilers: &["bin/mcc"],
        flags: &["-x", "musa", "--offload-arch={arch}", "-I{root}/include", "-fPIC"],
        architecture: Some(["MUSA_ARCH", "mp_31"]),
        api: ["musa_runtime.h", "musa", "musaDeviceProp"],
        warps: &[("mp_21", 128), ("mp_22", 128), ("", 32)],
        library_folders: &["lib"],
        library: "dylib=musart",
    },
    Backend {
        name: "cambricon",
        signs: &[Sign::Variable],
        variables: &["NEUWARE_HOME"],
        default_root: "/usr/local/neuware",
        compilers: &[],
        flags: &[],
        architecture: None,
        api: [""; 3],
        warps: &[],
        library_folders: &[],
        library: "",
    },
    Backend {
        name: "nvidia",
        signs: &[Sign::DeviceFile("nvidia")],
        variables: &["CUDA_HOME", "CUDA_PATH"],
        default_root: "/usr/local/cuda",
        compilers: &["bin/nvcc"],
        flags: &[
            "-DOW_PTX=1",
            "-gencode=arch=compute_80,code=sm_80",
            "-gencode=arch=compute_90a,code=sm_90a",
            // Later GPUs compile this when they first load it.
            "-gencode=arch=compute_90,code=compute_90",
            "-Xfatbin=-compress-all",
            "-Xptxas=--warn-on-spills",
            "-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics",
        ],
        architecture: None,
        api: CUDA_API,
        warps: &[("", 32)],
        library_folders: &["lib64", "lib"],
        library: "static=cudart_static",
    },
];
