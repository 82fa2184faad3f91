//! Builds the model, and lays it out as a CANN toolkit: a compiler, headers and `libascendcl.so`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=model");
    println!("cargo::rerun-if-changed=src/lib.rs");
    let toolkit = PathBuf::from(env::var("OUT_DIR")?).join("toolkit");
    let libraries = toolkit.join("lib64");
    for folder in ["bin", "include", "lib64"] {
        fs::create_dir_all(toolkit.join(folder))?;
    }
    fs::copy("model/bisheng.sh", toolkit.join("bin/bisheng"))?;
    for header in ["kernel_operator.h", "model.h"] {
        fs::copy(format!("model/{header}"), toolkit.join("include").join(header))?;
    }

    let mut model = cc::Build::new();
    model
        .cpp(true)
        .std("c++17")
        .opt_level(3)
        .debug(false)
        .flags(["-fno-strict-aliasing", "-ffp-contract=off"]);
    // Calls within the library, and its thread's device, are reached with no help from the loader.
    model.flags(["-fno-semantic-interposition", "-ftls-model=initial-exec"]);
    model.flag("-Wno-missing-field-initializers").warnings_into_errors(true);
    let objects = model
        .files(["core", "cube", "launch", "runtime", "vector"].map(|name| format!("model/{name}.cpp")))
        .try_compile_intermediates()?;
    let mut link = model.get_compiler().to_command();
    link.args(["-shared", "-Wl,-soname,libascendcl.so", "-o"])
        .arg(libraries.join("libascendcl.so"))
        .args(objects);
    if !link.status()?.success() {
        return Err(format!("{link:?} failed").into());
    }

    cxx_build::bridge("src/lib.rs")
        .file("model/bridge.cpp")
        .std("c++17")
        .opt_level(0)
        .try_compile("ascend_model_bridge")?;
    println!("cargo::rustc-link-search=native={}", libraries.display());
    println!("cargo::rustc-link-lib=dylib=ascendcl");
    println!("cargo::rustc-link-arg=--for-linker=-rpath={}", libraries.display());
    println!("cargo::rustc-env=MODEL_TOOLKIT={}", toolkit.display());
    Ok(())
}
