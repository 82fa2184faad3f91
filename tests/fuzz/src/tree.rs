//! What the installer reads: the manifest of a tree, and the `config.ini` beside it. The first byte says which.

use std::fs;
use std::path::Path;

use opwright_installer::{MANIFEST, Manifest};

use crate::config::Config;

pub fn run(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    match input.split_first() {
        Some((b'M', text)) => manifest(folder.path(), text),
        Some((_, text)) => config(folder.path(), text),
        None => false,
    }
}

/// One that is read names nothing outside the tree, and survives being written.
fn manifest(tree: &Path, text: &[u8]) -> bool {
    fs::write(tree.join(MANIFEST), text).unwrap();
    let Ok(manifest) = Manifest::read(tree) else { return false };
    for path in manifest.files.keys().map(|path| path.to_str().unwrap()).chain([manifest.vendor.as_str()]) {
        assert!(!path.starts_with('/') && path.split('/').all(|part| part != ".."), "{path:?}");
    }
    assert!(manifest.faults(tree).len() <= manifest.files.len());
    fs::write(tree.join(MANIFEST), serde_json::to_vec(&manifest).unwrap()).unwrap();
    assert_eq!(Manifest::read(tree).unwrap().files, manifest.files);
    true
}

/// Listing a vendor and removing it again keeps the other vendors and every other line.
fn config(vendors: &Path, text: &[u8]) -> bool {
    let path = vendors.join("config.ini");
    fs::write(&path, text).unwrap();
    let read = || Config::read(vendors).unwrap();
    let vendor = format!("v{}", opwright_installer::sha256(text));
    read().put_first(&vendor, false).unwrap().commit().unwrap();
    assert!(read().remove(&vendor).unwrap() && !read().remove(&vendor).unwrap());

    let words = |text: &[u8]| -> Vec<Vec<u8>> {
        let words = text.split(|byte| !byte.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        words.filter(|word| ![&b"load"[..], b"priority"].contains(word)).map(Vec::from).collect()
    };
    assert_eq!(words(&fs::read(&path).unwrap_or_default()), words(text));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let manifest = |path: &str| {
        let files = format!(r#""files":{{"{path}":{{"sha256":"00","executable":true}}}}"#);
        format!(r#"M{{"format":1,"vendor":"v","version":"1.2.0-rc.1","operators":{{"add":["a"]}},{files}}}"#)
    };
    let configs = ["Cload_priority=a,b\n", "C\u{feff}[x]\r\n load_priority = a , b,\r\nother=1", "C# none"];
    let manifests = ["bin/opwright", "manifest.json", "../outside"].map(manifest);
    manifests.into_iter().chain(configs.map(String::from)).map(String::into_bytes).collect()
}
