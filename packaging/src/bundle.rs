//! Wrapping a tree in one file, whose bytes depend on nothing but the tree and the options.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use opwright_installer::sha256;
use tar::{Builder, EntryType, Header};

use crate::options::Options;
use crate::tree::Tree;

/// The `.run` file: `header.sh`, then the archive.
pub fn installer(tree: &Tree, script: &str, options: &Options) -> Result<Vec<u8>> {
    let mut top = Tree::default();
    top.program("install.sh", script);
    top.data("help.info", include_str!("../help.info"));
    let folder = Path::new("packages/vendors").join(&options.vendor_name);
    let payload = archive(&[(Path::new(""), &top), (&folder, tree)], options)?;

    let template = include_str!("../header.sh");
    let unpacked: usize = tree.0.values().map(|content| content.bytes.len()).sum();
    let header = template
        .replace("@FIRST_LINE@", &(template.lines().count() + 1).to_string())
        .replace("@MEBIBYTES@", &(unpacked.div_ceil(1 << 20) + 1).to_string())
        .replace("@VENDOR@", &options.vendor_name);
    let (before, after) = header.split_once("checksum='@CHECKSUM@'\n").expect("it is the third line");
    let checksum =
        format!("checksum='{}'\n", sha256(&[before.as_bytes(), after.as_bytes(), &payload].concat()));
    Ok([before.as_bytes(), checksum.as_bytes(), after.as_bytes(), &payload].concat())
}

/// A `.run` file that installs nothing.
pub fn empty(options: &Options) -> Result<Vec<u8>> {
    let mut tree = Tree::default();
    tree.data(
        "version.info",
        format!("vendor={}\nversion={}\noperators=\n", options.vendor_name, options.version),
    );
    installer(&tree, include_str!("../empty.sh"), options)
}

/// The `.tar.gz` of `--static`, with one folder at its top.
pub fn tarball(tree: &Tree, options: &Options) -> Result<Vec<u8>> {
    archive(&[(Path::new(&options.stem()), tree)], options)
}

fn archive(trees: &[(&Path, &Tree)], options: &Options) -> Result<Vec<u8>> {
    let mut tar = Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let mut append = |path: &Path, kind, mode, bytes: &[u8]| {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(options.source_date_epoch);
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, path, bytes)
    };
    let files =
        trees.iter().flat_map(|(top, tree)| tree.0.iter().map(|(path, content)| (top.join(path), content)));
    let files: Vec<_> = files.collect();
    let folders: BTreeSet<_> = files.iter().flat_map(|(path, _)| path.ancestors().skip(1)).collect();
    for folder in folders.into_iter().filter(|folder| !folder.as_os_str().is_empty()) {
        append(folder, EntryType::Directory, 0o755, &[])?;
    }
    for (path, content) in &files {
        append(path, EntryType::Regular, if content.executable { 0o755 } else { 0o644 }, &content.bytes)?;
    }
    Ok(tar.into_inner()?.finish()?)
}
