//! The C++ interface and the CMake package, from an installed tree.

use std::fs;

use crate::support::{FULL, OLD, Run, Site, clients};

#[test]
fn cmake_finds_a_moved_tree_and_its_programs_pass() {
    let site = Site::with(&FULL);
    let moved = site.path("moved with spaces");
    fs::rename(site.tree(), &moved).unwrap();
    let configure = |version: &str| {
        let mut cmake = site.command("cmake");
        cmake
            .env("CMAKE_PREFIX_PATH", &moved)
            .args(["-B", "build", &format!("-DWANTED={version}")])
            .arg(clients());
        cmake
    };
    configure("99.0").fails("compatible with requested version");
    configure("0.0.1...0.0.9").fails("compatible with requested version");
    configure("0.0.1").ok();
    configure(env!("CARGO_PKG_VERSION")).ok();
    site.command("cmake").args(["--build", "build"]).ok();
    for program in ["families", "runtime_shared", "runtime_static"] {
        assert_eq!(site.command(site.path("build").join(program)).ok(), "passed\n");
    }
}

#[test]
fn cmake_takes_a_later_version_and_links_from_a_path_with_a_comma() {
    let site = Site::with_root("a,b c");
    site.install(&OLD).ok();
    site.command("cmake")
        .env("CMAKE_PREFIX_PATH", site.tree())
        .args(["-B", "build", "-DWANTED=0.1"])
        .arg(clients())
        .ok();
    site.command("cmake").args(["--build", "build", "--target", "runtime_shared"]).ok();
    assert_eq!(site.command(site.path("build/runtime_shared")).ok(), "passed\n");
}

#[test]
fn pkg_config_serves_cpp_too() {
    let site = Site::with(&FULL);
    let compiler = ["c++", "-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover"];
    let program = site.compile(&compiler, "families.cpp", &site.tree(), &["opwright-static"]);
    // The sanitiser would otherwise end the program at the allocation that is meant to fail.
    assert_eq!(site.command(program).env("ASAN_OPTIONS", "allocator_may_return_null=1").ok(), "passed\n");
}

#[test]
fn programs_pass() {
    let site = Site::with(&FULL);
    let counted = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=posix_memalign,--wrap=_Znwm";
    let program =
        site.compile(&["c++", "-std=c++17", counted], "programs.cpp", &site.tree(), &["opwright-static"]);
    assert_eq!(site.command(program).env("OPWRIGHT_NUM_THREADS", "3").ok(), "passed\n");
}
