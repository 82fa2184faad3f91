//! Beside a real CANN, our descriptors and executors take the prefix `ow` for `acl`, and our stand-ins for its
//! devices, memory and streams are left out. So no symbol or header of a bundle can hide one of CANN's.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use opwright_codegen::workspace_root;

use crate::options::Options;
use crate::tree::{INCLUDE, Tree};

/// The headers that are kept, and their new names.
const KEPT: [[&str; 2]; 2] =
    [["aclnn/acl_meta.h", "opwright/descriptors.h"], ["aclnn/aclnn_base.h", "opwright/base.h"]];
/// It is declared among the stand-ins, and has our errors.
const MESSAGE: &str = "aclGetRecentErrMsg";
/// What such a bundle declares beside our other functions.
const SYNCHRONIZE: &str = "
/* Waits as aclrtSynchronizeStream does. Then it returns ACLNN_ERR_PARAM_INVALID, once, if a kernel of ours on this
   stream has met an index that was out of range. */
aclnnStatus owSynchronizeStream(aclrtStream stream);
";
/// What is for the static library alone, which has the stand-ins in it.
const STATIC: [&str; 3] = ["op_api/lib/libopwright.a", "share/cmake", "share/pkgconfig/opwright-static.pc"];

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Each name, and each other character, of some C.
fn tokens(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|c| !is_in_name(c))
        .flat_map(|piece| <[_; 2]>::from(piece.split_at(piece.trim_end_matches(|c| !is_in_name(c)).len())))
}

/// The new names of the functions of the kept headers, and those of their types.
fn new_names() -> Result<[BTreeMap<String, String>; 2]> {
    let (mut functions, mut types) = (vec![MESSAGE.to_owned()], Vec::new());
    for [path, _] in KEPT {
        let text = fs::read_to_string(workspace_root().join("ffi/runtime/include").join(path))?;
        // A declaration starts its line.
        for line in text.lines().filter(|line| line.starts_with(is_in_name)) {
            let last_name = |text: &str| {
                tokens(text).filter(|token| token.starts_with(is_in_name)).last().map(String::from)
            };
            if line.starts_with("typedef struct") {
                types.extend(line.split_once(';').and_then(|(start, _)| last_name(start)));
            } else {
                functions.extend(line.split_once('(').and_then(|(start, _)| last_name(start)));
            }
        }
    }
    let renamed = |name: String| {
        let new = name.strip_prefix("acl").map(|rest| format!("ow{rest}"));
        let new = new.or(name.strip_prefix("Acl").map(|rest| format!("Ow{rest}")))?;
        Some((name, new))
    };
    Ok([functions, types].map(|names| names.into_iter().filter_map(renamed).collect()))
}

/// Links a runtime library from the static one. It exports only the new names, and what those do not reach goes.
pub fn link_runtime(archive: &[u8], options: &Options) -> Result<Vec<u8>> {
    let ([functions, _], scratch) = (new_names()?, tempfile::tempdir()?);
    let exported: String = functions.values().map(|name| format!("{name}; ")).collect();
    fs::write(scratch.path().join("exports"), format!("{{ global: owrtServices; {exported}local: *; }};\n"))?;
    fs::write(scratch.path().join("all.a"), archive)?;
    let mut linker = Command::new(options.target.tool("gcc"));
    linker.current_dir(scratch.path()).args(["-shared", "-o", "runtime.so", "-Wl,--undefined=owrtServices"]);
    linker.args(functions.iter().map(|(old, new)| format!("-Wl,--undefined={old},--defsym={new}={old}")));
    linker
        .arg("-Wl,-soname,libopwright_runtime.so,-z,nodelete,-z,defs,--gc-sections,--version-script=exports");
    linker.args((!options.debug).then_some("-s")).args([
        "all.a",
        "-lpthread",
        "-ldl",
        "-lm",
        "-lrt",
        "-lutil",
    ]);
    ensure!(
        linker.status().with_context(|| format!("cannot run {:?}", linker.get_program()))?.success(),
        "{linker:?} failed"
    );
    Ok(fs::read(scratch.path().join("runtime.so"))?)
}

/// Takes the stand-ins' headers and the static library out of a tree, and puts the new names in the other headers.
pub fn leave_out_stand_ins(tree: &mut Tree) -> Result<()> {
    let include = Path::new(INCLUDE);
    for [old, new] in KEPT {
        let header = tree.0.remove(&include.join(old)).with_context(|| format!("the tree lacks {old}"))?;
        tree.0.insert(include.join(new), header);
    }
    for path in opwright_installer::files_in(&workspace_root().join("ffi/runtime/include"))? {
        tree.0.remove(&include.join(path));
    }
    tree.0.retain(|path, _| !STATIC.iter().any(|part| path.starts_with(part)));

    let [mut names, types] = new_names()?;
    names.extend(types.into_iter().chain([("OK".into(), "OW_OK".into())]));
    for (_, header) in tree.0.iter_mut().filter(|(path, _)| path.starts_with(include)) {
        let status = "typedef int32_t aclnnStatus;\n";
        let text = str::from_utf8(&header.bytes)?.replace(
            status,
            &format!(
                "{status}\n/* The cause of this thread's latest failures. */\nconst char* {MESSAGE}(void);\n"
            ),
        );
        let last = "aclnnStatus aclnnFinalize(void);\n";
        let text = text.replace(last, &format!("{last}{SYNCHRONIZE}"));
        let text = KEPT.iter().fold(text, |text, [old, new]| text.replace(old, new));
        header.bytes = tokens(&text)
            .map(|token| names.get(token).map_or(token, String::as_str))
            .collect::<String>()
            .into();
    }
    Ok(())
}
