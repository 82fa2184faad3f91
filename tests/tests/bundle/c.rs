//! The C interface, from an installed tree.

use std::collections::BTreeSet;
use std::fs;

use opwright_codegen::c::Symbols;
use opwright_codegen::{Catalog, workspace_root};
use opwright_installer::{OPERATOR_LIBRARY, RUNTIME_LIBRARY, files_in};

use crate::support::{FULL, Run, Site, command, exports, operator_exports};

const C99: &[&str] = &["cc", "-std=c99"];

#[test]
fn clients_pass_with_shared_libraries_in_a_tree_that_was_moved() {
    let site = Site::with(&FULL);
    let moved = site.path("moved,with,commas");
    fs::rename(site.tree(), &moved).unwrap();
    for client in ["runtime.c", "families.c", "groups.c", "programs.c", "gpu.c"] {
        let program = site.compile(C99, client, &moved, &["opwright"]);
        assert!(command("readelf").arg("--dynamic").arg(&program).ok().contains("[libcust_opapi.so]"));
        assert_eq!(site.command(program).env("OPWRIGHT_NUM_THREADS", "3").ok(), "passed\n");
    }
    let as_cpp = site.compile(&["c++", "-x", "c++", "-std=c++11"], "families.c", &moved, &["opwright"]);
    assert_eq!(site.command(&as_cpp).env("OPWRIGHT_ISA", "scalar").ok(), "passed\n");
    site.command(&as_cpp).env("OPWRIGHT_NUM_THREADS", "many").fails("OPWRIGHT_NUM_THREADS: expected");
    site.command(&as_cpp).env("OPWRIGHT_DEVICE", "cuda").fails("a build with the feature `cuda`");
    site.command(&as_cpp).env("OPWRIGHT_ISA", "mmx").fails("OPWRIGHT_ISA: expected");
}

#[test]
fn clients_pass_with_the_static_library_alone() {
    let site = Site::with(&FULL);
    let partly = site.compile(C99, "families.c", &site.tree(), &["opwright-static"]);
    fs::rename(partly, site.path("partly")).unwrap();
    let wholly =
        site.compile(&["cc", "-std=c99", "-static"], "runtime.c", &site.tree(), &["--static", "opwright"]);
    site.uninstall().ok();
    assert_eq!(site.command(site.path("partly")).ok(), "passed\n");
    assert_eq!(site.command(wholly).ok(), "passed\n");
}

#[test]
fn each_header_stands_alone_as_c99_and_as_cpp() {
    let site = Site::with(&FULL);
    let include = site.tree().join("op_api/include");
    let mut headers = files_in(&include).unwrap();
    headers.retain(|path| path.extension().unwrap() == "h" && !path.starts_with("opwright"));
    assert!(headers.len() > opwright::definitions().count() / 2);
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let strict = ["-fsyntax-only", "-I.", "-Wall", "-Wextra", "-Werror", "-pedantic"];
        command("cc").current_dir(&include).args(language).args(strict).args(&headers).ok();
    }
}

#[test]
fn the_operator_library_exports_only_operators_and_finds_the_runtime_beside_it() {
    let site = Site::with(&FULL);
    let (operators, runtime) = (site.tree().join(OPERATOR_LIBRARY), site.tree().join(RUNTIME_LIBRARY));
    let dynamic = |library| command("readelf").env("LC_ALL", "C").arg("--dynamic").arg(library).ok();
    assert!(dynamic(&runtime).contains("soname: [libopwright_runtime.so]"));
    for entry in
        ["soname: [libcust_opapi.so]", "Shared library: [libopwright_runtime.so]", "runpath: [$ORIGIN]"]
    {
        assert!(dynamic(&operators).contains(entry), "{entry}");
    }

    let catalog = Catalog::read(workspace_root()).unwrap();
    let shipped = catalog.operators.iter().filter(|operator| !operator.experimental);
    let symbols = shipped.flat_map(|operator| Symbols::of(operator).all());
    assert_eq!(
        operator_exports(&operators),
        symbols.chain(opwright_codegen::group::SYMBOLS.map(String::from)).collect()
    );

    let has_pool = |library| {
        command("nm").args(["--dynamic", "--undefined-only"]).arg(library).ok().contains("pthread_create")
    };
    assert!(has_pool(&runtime) && !has_pool(&operators));
}

#[test]
fn the_runtime_exports_what_its_headers_declare() {
    let site = Site::with(&FULL);
    let include = site.tree().join("op_api/include");
    let headers = files_in(&workspace_root().join("ffi/runtime/include")).unwrap();
    let text: String =
        headers.iter().map(|header| fs::read_to_string(include.join(header)).unwrap()).collect();
    let before_brackets = text.split('(').filter_map(|before| before.rsplit([' ', '*', '\n']).next());
    let mut declared: BTreeSet<_> = before_brackets
        .filter(|name| ["acl", "Acl", "Hccl", "owrt"].iter().any(|stem| name.starts_with(stem)))
        .map(String::from)
        .collect();
    declared.insert("owrtServices".into());
    assert_eq!(exports(&site.tree().join(RUNTIME_LIBRARY)), declared);
}

#[test]
fn the_libraries_export_the_listed_symbols() {
    let site = Site::with(&FULL);
    let exported: BTreeSet<String> = [OPERATOR_LIBRARY, RUNTIME_LIBRARY]
        .map(|library| site.tree().join(library))
        .iter()
        .flat_map(|library| {
            let name = library.file_name().unwrap().display().to_string();
            exports(library).into_iter().map(move |symbol| format!("{name}: {symbol}"))
        })
        .collect();
    let list = fs::read_to_string(workspace_root().join("tests/releases/c_symbols.txt")).unwrap();
    let listed: BTreeSet<String> = list.lines().map(String::from).collect();
    let gone: Vec<_> = listed.difference(&exported).collect();
    assert!(gone.is_empty(), "programs that were linked to these would no longer start: {gone:#?}");
    let new: Vec<_> = exported.difference(&listed).collect();
    assert!(new.is_empty(), "add these to tests/releases/c_symbols.txt: {new:#?}");
}

#[test]
fn the_runtime_of_another_release_is_refused() {
    let site = Site::with(&FULL);
    let program = site.compile(C99, "other_runtime.c", &site.tree(), &["opwright"]);
    assert!(site.command(program).ok().contains("the libopwright_runtime.so of another release"));
}
