//! Builds every GPU kernel for the emulator: `emulator WARP FOLDER [COMPILER FLAG]...`.

use std::error::Error;
use std::path::Path;

use opwright_device::toolchain::build_emulator;

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [warp, out, flags @ ..] = &arguments[..] else { return Err("expected WARP FOLDER [FLAG]...".into()) };
    let root = opwright_codegen::workspace_root();
    let mut folders = vec![("gemm".to_owned(), root.join("common/gemm/src/cuda"))];
    for family in std::fs::read_dir(root.join("ops"))? {
        let family = family?;
        folders.push((family.file_name().to_string_lossy().into(), family.path().join("src/kernel/cuda")));
    }
    let crates: Vec<_> = folders
        .iter()
        .filter(|(_, folder)| folder.is_dir())
        .map(|(name, folder)| (&**name, &**folder))
        .collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    if let Err(error) = build_emulator(&crates, warp.parse()?, &flags, Path::new(out)) {
        eprintln!("{error}");
        std::process::exit(1);
    }
    Ok(())
}
