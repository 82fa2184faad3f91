//! The C++ interface and the CMake package, from an installed tree.

use std::fs;

use crate::support::{FULL, Run, Site, clients};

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
    configure("0.0.1").fails("compatible with requested version");
    configure(env!("CARGO_PKG_VERSION")).ok();
    site.command("cmake").args(["--build", "build"]).ok();
    for program in ["families", "runtime_shared", "runtime_static"] {
        assert_eq!(site.command(site.path("build").join(program)).ok(), "passed\n");
    }
}

#[test]
fn pkg_config_serves_cpp_too() {
    let site = Site::with(&FULL);
    let compiler = ["c++", "-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover"];
    let program = site.compile(&compiler, "families.cpp", &site.tree(), &["opwright-static"]);
    // The sanitiser would otherwise end the program at the allocation that is meant to fail.
    assert_eq!(site.command(program).env("ASAN_OPTIONS", "allocator_may_return_null=1").ok(), "passed\n");
}
