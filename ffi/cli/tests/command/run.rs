//! `run`, and the files that it reads and writes.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::process::Stdio;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use safetensors::SafeTensors;
use serde_json::json;

use crate::shell::Shell;

/// A checkpoint with metadata, and with dtypes that no operator takes.
fn save_checkpoint(shell: &Shell, file: &str) -> Vec<u8> {
    let header = json!({
        "__metadata__": { "format": "pt", "note": "mine" },
        "steps": { "dtype": "F64", "shape": [], "data_offsets": [0, 8] },
        "lm_head": { "dtype": "F32", "shape": [2, 2], "data_offsets": [8, 24] },
        "factors": { "dtype": "F8_E4M3", "shape": [3], "data_offsets": [24, 27] },
    });
    shell.save_raw(file, &format!("{:400}", header.to_string()), &Vec::from_iter(1..=27));
    fs::read(shell.path(file)).unwrap()
}

#[track_caller]
fn assert_keeps(new: &[u8], old: &[u8]) {
    let metadata = |bytes| SafeTensors::read_metadata(bytes).unwrap().1.metadata().clone();
    assert_eq!(metadata(new), metadata(old));
    let tensors = SafeTensors::deserialize(new).unwrap();
    for (name, tensor) in SafeTensors::deserialize(old).unwrap().iter() {
        assert_eq!(tensors.tensor(name).unwrap(), tensor);
    }
    for (name, tensor) in tensors.iter() {
        let offset = tensor.data().as_ptr().addr() - new.as_ptr().addr();
        assert!(offset.is_multiple_of(tensor.dtype().bitsize() / 8), "{name} is not aligned");
    }
}

#[test]
fn run_takes_tensors_by_name_and_may_add_to_its_input() {
    let shell = Shell::new();
    shell.save("my data.safetensors", &[("X", &[1.0, 2.0]), ("layer.0.y", &[10.0, 20.0])]);
    let report = shell.json("run add y=layer.0.y alpha=2 -i my~data.safetensors -o my~data.safetensors");
    assert_eq!(report["outputs"], json!({ "out": { "dtype": "f32", "shape": [1, 2] } }));
    assert_eq!(shell.load::<f32>("my data.safetensors", "out"), [21.0, 42.0]);

    symlink("my data.safetensors", shell.path("link")).unwrap();
    shell.text("run permute x=out ids=i64[1,2]:2,0 experts=3 -i link -o link");
    assert_eq!(shell.load::<i32>("my data.safetensors", "ends"), [1, 1, 2]);
    assert!(shell.path("link").is_symlink());
}

#[test]
fn a_failed_run_names_the_cause_and_leaves_the_output_as_it_was() {
    let shell = Shell::new();
    shell.save("a", &[("x", &[1.0, 2.0]), ("y", &[1.0, 2.0, 3.0])]);
    shell.save("b", &[("x", &[1.0, 2.0])]);
    fs::write(shell.path("out"), "precious").unwrap();
    let whole = fs::read(shell.path("a")).unwrap();
    for length in [0, 5, 20, whole.len() - 1] {
        fs::write(shell.path("cut"), &whole[..length]).unwrap();
        shell.fails("run add -i cut -o out", "cannot read cut: it is truncated");
    }
    shell.fails(
        "run add -i a -o out",
        "add: y: expected a shape that broadcasts against f32[1, 2], got f32[1, 3]",
    );
    shell.fails("run add y=f16[2] -i a -o out", "add: y: expected f32");
    shell.fails("run add -i b -o out", "got none; the input files hold \"x\"");
    shell.fails("run add -i a -i b -o out", "\"x\" could be \"x\" in a or \"x\" in b");
    shell.fails("run add -i absent -o out", "cannot read absent");
    shell.fails(
        "run permute ids=i32[1,1]:4 experts=4 -i b -o out",
        "expected an expert below 4, or -1, got 4",
    );
    shell.fails("run add y=x -i b -o nowhere/out", "cannot write nowhere/out: its folder does not exist");
    fs::create_dir(shell.path("folder")).unwrap();
    shell.fails("run add y=x -i b -o folder", "not a regular file");

    assert_eq!(fs::read_to_string(shell.path("out")).unwrap(), "precious");
    assert_eq!(shell.files().len(), 5);
}

#[test]
fn a_checkpoint_keeps_its_tensors_and_metadata_under_any_name() {
    for output in ["model", "./folder/../model", "link", "hard", "other"] {
        let shell = Shell::new();
        let old = save_checkpoint(&shell, "model");
        save_checkpoint(&shell, "other");
        fs::create_dir(shell.path("folder")).unwrap();
        symlink("model", shell.path("link")).unwrap();
        fs::hard_link(shell.path("model"), shell.path("hard")).unwrap();

        let line = format!("run pack weight=lm_head -i model -o {output}");
        assert!(shell.text(&line).contains("kept its 3 other tensors"));
        let new = fs::read(shell.path(output)).unwrap();
        assert_keeps(&new, &old);
        assert_keeps(&fs::read(shell.path("model")).unwrap(), &old);
        shell.text("run pack weight=lm_head -i other -o alone");
        assert_eq!(shell.load::<u8>(output, "packed"), shell.load::<u8>("alone", "packed"));

        shell.text(&line);
        assert_eq!(fs::read(shell.path(output)).unwrap(), new);
        assert_eq!(shell.files(), ["alone", "folder", "hard", "link", "model", "other"]);
    }
}

#[test]
fn a_result_replaces_only_an_earlier_result_or_what_it_updates() {
    let shell = Shell::new();
    shell.save("data", &[("x", &[1.0]), ("y", &[2.0]), ("out", &[7.0])]);
    shell.fails("run add -i data -o data", "its own tensor \"out\" would be lost");
    assert_eq!(shell.load::<f32>("data", "out"), [7.0]);
    shell.text("run add -i data -o data --overwrite");
    assert_eq!([shell.load::<f32>("data", "out"), shell.load("data", "y")], [[3.0], [2.0]]);

    shell.text("run route logits=f32[1,2]:0,1 k=1 -o results");
    shell.text("run add -i data -o results");
    shell.text("run add x=out y=out -i results -o results");
    assert_eq!(
        (shell.load::<f32>("results", "out"), shell.load::<i32>("results", "ids")),
        (vec![6.0], vec![1])
    );

    shell.save("heads", &[("q", &[1.0, 2.0]), ("k", &[3.0, 4.0]), ("layer.0.k", &[5.0, 6.0])]);
    let turn = "run rope_in_place cos=f32[1,2]:0 sin=f32[1,2]:1 -i heads -o heads";
    shell.fails(&format!("{turn} k=layer.0.k"), "its own tensor \"k\" would be lost");
    shell.text(turn);
    assert_eq!(
        [shell.load::<f32>("heads", "k"), shell.load("heads", "layer.0.k")],
        [[-4.0, 3.0], [5.0, 6.0]]
    );
}

#[test]
fn a_file_of_another_kind_is_named_and_never_written_over() {
    let shell = Shell::new();
    let whole = save_checkpoint(&shell, "file");
    let tensor = r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#;
    shell.save_raw("file", &format!(r#"{{"x":{tensor},"x":{tensor}}}"#), &[]);
    let repeated = fs::read(shell.path("file")).unwrap();
    shell.save_raw("file", r#"{"x":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}"#, &[0; 4]);
    let short = fs::read(shell.path("file")).unwrap();
    for (contents, cause) in [
        (&b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"[..], "a Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08\0\0model/data.pkl", "a PyTorch checkpoint"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "a Python pickle"),
        (b"GGUF\x03\0\0\0\x01\0\0\0", "a GGUF file"),
        (b"\x93NUMPY\x01\0v\0{'descr'", "a NumPy array"),
        (b"<!doctype html><title>404</title>", "HTML"),
        (b"{\n  \"weight_map\": {}\n}", "JSON"),
        (b"my own notes", "it is not a safetensors file"),
        (&whole[..whole.len() - 1], "it is truncated"),
        (&[&whole[..], b"!"].concat(), "1 bytes after its last tensor"),
        (&repeated, "two tensors named \"x\""),
        (&short, "the data of \"x\" has not the size"),
    ] {
        fs::write(shell.path("file"), contents).unwrap();
        shell.fails("run add -i file -o out", cause);
        shell.fails("run add x=f32[1] y=f32[1] -o file --overwrite", cause);
        assert_eq!(fs::read(shell.path("file")).unwrap(), contents);
    }
    shell.fifo("fifo");
    shell.fails("run add -i fifo -o out", "not a regular file");
    shell.fails("run add x=f32[1] y=f32[1] -o fifo", "not a regular file");
    assert_eq!(shell.files(), ["fifo", "file"]);

    fs::write(shell.path("file"), "").unwrap();
    shell.text("run add x=f32[1]:1 y=f32[1]:2 -o file");
    assert_eq!(shell.load::<f32>("file", "out"), [3.0]);
}

#[test]
fn a_file_keeps_its_mode_owner_and_attributes() {
    let shell = Shell::new();
    let path = shell.path("model");
    let old = save_checkpoint(&shell, "model");
    // Only root may give it away, and not every file system has attributes.
    let is_root = chown(&path, Some(1234), Some(4321)).is_ok();
    _ = setxattr(&path, "user.origin", b"hub", XattrFlags::empty());
    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    let attributes = || {
        let metadata = fs::metadata(&path).unwrap();
        let mut origin = [0; 3];
        _ = getxattr(&path, "user.origin", &mut origin[..]);
        (metadata.mode(), metadata.uid(), metadata.gid(), origin)
    };
    let before = attributes();
    shell.text("run add x=f32[1] y=f32[1] -o model");
    assert_eq!(attributes(), before);
    assert_keeps(&fs::read(&path).unwrap(), &old);

    if !is_root {
        fs::set_permissions(&path, Permissions::from_mode(0o440)).unwrap();
        shell.fails("run pack weight=lm_head -i model -o model", "Permission denied");
    }
}

#[test]
fn an_output_may_be_a_link_to_nothing_or_start_with_a_tilde() {
    let shell = Shell::new();
    fs::create_dir(shell.path("home")).unwrap();
    symlink("../target", shell.path("home/link")).unwrap();
    let mut command = shell.command("run add x=f32[1]:1 y=f32[1]:2");
    assert!(
        command.arg("--output=~/link").env("HOME", shell.path("home")).output().unwrap().status.success()
    );
    assert!(shell.path("home/link").is_symlink());
    assert_eq!(shell.load::<f32>("target", "out"), [3.0]);

    symlink("circle", shell.path("circle")).unwrap();
    shell.fails("run add x=f32[1] y=f32[1] -o circle", "its links lead in a circle");
}

#[test]
fn commands_that_write_one_file_at_once_keep_each_others_results() {
    let calls = ["add x=f32[500000] y=f32[1]", "pack weight=f32[700,700]", "route logits=f32[9000,8] k=2"];
    for _ in 0..8 {
        let shell = Shell::new();
        let start =
            |call| shell.command(&format!("run {call} -o all")).stdout(Stdio::null()).spawn().unwrap();
        for mut child in calls.map(start) {
            assert!(child.wait().unwrap().success());
        }
        let bytes = fs::read(shell.path("all")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(HashSet::from_iter(tensors.names()), HashSet::from(["out", "packed", "weights", "ids"]));
        assert_eq!(shell.files(), ["all"]);
    }
}

#[test]
fn random_integers_are_distinct_in_a_row_or_in_the_whole_tensor() {
    let shell = Shell::new();
    let draw = |tensor: &str| {
        shell.text(&format!("run add x={tensor} y=i32[1] -o out"));
        shell.load::<i32>("out", "out")
    };
    let ids = draw("i32[4000,8]:-3..37");
    assert!(ids.chunks(8).all(|row| HashSet::<_>::from_iter(row).len() == 8));
    // Each of the 40 is expected 800 times, with a deviation of 25.
    let counts = (-3..37).map(|id| ids.iter().filter(|&&other| other == id).count());
    assert!(counts.clone().all(|count| count.abs_diff(800) < 150) && counts.sum::<usize>() == ids.len());

    for length in [0, 1, 2, 64, 1001] {
        let mut order = draw(&format!("i32[{length},1]:Shuffled"));
        assert!(order.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) == 1).count() < 20);
        order.sort();
        assert_eq!(order, Vec::from_iter(0..length));
    }
    shell.fails("plan add x=i8[200]:shuffled y=i8[1]", "i8 cannot hold 199");
}
