//! Short of memory or of disk, the command works, or exits with 1, names the cause and leaves nothing.

use std::fmt::Write;
use std::fs;

use serde_json::json;

use crate::shell::Shell;

const ONE_GIB: &str = "-v 1048576";

#[track_caller]
fn runs_out(shell: &Shell, line: &str, cause: &str) {
    let before = shell.files();
    let output = shell.run(line);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(cause), "{line}: {output:?}");
    assert_eq!(shell.files(), before);
}

#[test]
fn a_result_that_fits_in_memory_once_is_written() {
    let shell = Shell::limited("-v 262144");
    shell.text("run add x=f32[2500,1]:1 y=f32[1,15000]:2 -o out --threads 2");
    // Nor is what the file holds already read into memory.
    shell.text("run pack weight=f32[8,8] -o out --threads 2");
    let out = shell.load::<f32>("out", "out");
    assert!(out.len() == 2500 * 15000 && out.iter().all(|&sum| sum == 3.0));
}

#[test]
fn random_integers_need_no_memory_but_their_own() {
    let shell = Shell::limited("-v 196608");
    shell.text("run add x=i32[12000000]:0..2000000000 y=i32[1] -o out --threads 2");
    let mut out = shell.load::<i32>("out", "out");
    out.sort_unstable();
    out.dedup();
    assert_eq!(out.len(), 12_000_000);
}

#[test]
fn what_does_not_fit_is_an_error() {
    let shell = Shell::limited(ONE_GIB);
    let cause = "cannot be allocated within the 1024 MiB that ulimit allows";
    runs_out(&shell, "run add x=f32[100000,1] y=f32[1,15000] -o out --threads 2", cause);
    runs_out(&shell, "run add x=i32[1000000000]:0..2000000000 y=i32[1] -o out --threads 2", cause);
    let paged = json!([{
        "name": "a", "kind": "paged", "dtype": "bf16", "batch": 1, "keys": 16_000_000, "heads": 8, "kv_heads": 8,
        "head_size": 128, "page_size": 1
    }]);
    fs::write(shell.path("paged.json"), paged.to_string()).unwrap();
    runs_out(&shell, "bench --workloads paged.json --threads 2", cause);
    runs_out(&shell, "bench --workloads /dev/zero --threads 2", "it is longer than 16 MiB");
    runs_out(&shell, "check add --threads 4096", "the stacks of 4096 threads");
}

#[test]
fn many_threads_fit() {
    assert!(
        Shell::limited(ONE_GIB).text("check add --threads 64 --isa scalar").contains(" operators passed")
    );
}

#[test]
fn a_header_of_90_megabytes_is_read() {
    let mut header = String::from(r#"{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}"#);
    while header.len() < 90_000_000 {
        write!(header, r#","{}":{{"dtype":"U8","shape":[0],"data_offsets":[4,4]}}"#, header.len()).unwrap();
    }
    let shell = Shell::limited(ONE_GIB);
    shell.save_raw("many", &(header + "}"), &4f32.to_le_bytes());
    shell.text("run add y=x -i many -o out --threads 2");
    assert_eq!(shell.load::<f32>("out", "out"), [8.0]);
}

#[test]
fn a_write_that_fails_half_way_leaves_the_old_file() {
    let shell = Shell::limited("-f 100");
    shell.save("model", &[("x", &[1.0, 2.0])]);
    let old = fs::read(shell.path("model")).unwrap();
    for output in ["model", "new"] {
        runs_out(&shell, &format!("run add x=f32[1000000] y=f32[1] -o {output}"), "File too large");
    }
    assert_eq!(fs::read(shell.path("model")).unwrap(), old);
}
