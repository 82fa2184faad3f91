//! `bench`, and its workloads files.

use std::fs;
use std::io::BufRead;

use serde_json::{Value, json};

use crate::shell::{Shell, column};

#[test]
fn bench_checks_and_counts_each_kind_of_workload() {
    let shell = Shell::new();
    let entry = |kind: &str, mut sizes: Value| {
        sizes
            .as_object_mut()
            .unwrap()
            .extend([("name", kind), ("kind", kind), ("dtype", "bf16")].map(|(k, v)| (k.into(), json!(v))));
        sizes
    };
    let attention = json!({
        "batch": 2, "queries": 100, "keys": 300, "heads": 6, "kv_heads": 2, "head_size": 128, "causal": true
    });
    let workloads = json!([
        entry("add", json!({ "rows": 3, "hidden": 5 })),
        entry("add_rms_norm", json!({ "rows": 600, "hidden": 512 })),
        entry("route", json!({ "rows": 9000, "experts": 128, "top_k": 2 })),
        entry("rope", json!({ "rows": 1200, "heads": 8, "head_size": 64 })),
        entry("linear", json!({ "rows": 130, "inner": 1024, "columns": 512 })),
        entry("grouped", json!({ "rows": 130, "inner": 512, "columns": 256, "experts": 8 })),
        entry("ffn", json!({ "rows": 70, "hidden": 512, "intermediate": 512 })),
        entry("moe", json!({ "rows": 1, "hidden": 256, "intermediate": 128, "experts": 16, "top_k": 2 })),
        entry("attention", attention),
    ]);
    let text = format!("\u{feff}{workloads:#}").replace('\n', "\r\n");
    fs::write(shell.path("mine.json"), text).unwrap();

    let report = shell.json("bench --workloads mine.json --seconds 0 --hot");
    assert_eq!(column(&report["rows"], "checked"), [&["all"][..], &["rows"; 8]].concat());
    let flops = |row: usize| report["rows"][row]["flops"].as_f64().unwrap() as u64;
    assert_eq!([flops(4), flops(5)], [2 * 130 * 1024 * 512, 2 * 130 * 512 * 256]);
    assert_eq!([flops(6), flops(7)], [6 * 70 * 512 * 512, 6 * 2 * 256 * 128]);
    assert_eq!(flops(8), 4 * 2 * 6 * 128 * (201..=300).sum::<u64>());
    // Two experts of sixteen are read.
    assert!(
        (report["rows"][7]["bytes"].as_f64().unwrap() / (2.0 * 3.0 * 256.0 * 128.0 * 2.0) - 1.0).abs() < 0.05
    );
    assert_eq!(report["rows"][0]["bytes"], json!(3.0 * 15.0 * 2.0));
    assert!(report["rows"].as_array().unwrap().iter().all(|row| row["share"].as_f64().unwrap() > 0.0));
}

#[test]
fn recurrent_layers_are_checked_from_their_initial_states() {
    let shell = Shell::new();
    let workloads = r#"[
        {"name": "a", "kind": "causal_conv", "dtype": "f32", "batch": 2, "tokens": 3, "channels": 5, "taps": 4},
        {"name": "b", "kind": "gated_delta_rule", "dtype": "bf16", "batch": 2, "tokens": 3, "heads": 4,
         "key_heads": 2, "head_size": 8},
        {"name": "c", "kind": "mamba2_scan", "dtype": "f16", "batch": 2, "tokens": 3, "heads": 4, "groups": 2,
         "head_size": 8, "state_size": 16}
    ]"#;
    fs::write(shell.path("mine.json"), workloads).unwrap();
    let rows = &shell.json("bench --workloads mine.json --seconds 0 --hot")["rows"];
    assert_eq!(column(rows, "checked"), ["all"; 3]);
    let flops = [0, 1, 2].map(|row| rows[row]["flops"].as_f64().unwrap() as u64);
    assert_eq!(flops, [2 * 6 * 5 * 4, 6 * 6 * 4 * 8 * 8, 4 * 6 * 4 * 8 * 16]);
    // x and the result, the weight, the states both ways, and then `slots` and `ends`.
    assert_eq!(rows[0]["bytes"].as_f64().unwrap() as u64, 4 * (2 * 30 + 20 + 2 * 40) + 2 * 4 + 2 * 8);
}

#[test]
fn bench_takes_a_filter_or_any_call() {
    let shell = Shell::new();
    assert_eq!(column(&shell.json("bench MOE/Route --seconds 0")["rows"], "name"), ["moe/route"]);
    assert!(
        shell.text("bench unpermute rows=f16[8,4] slots=i32[4,2]:0..8 --seconds 0").contains("unpermute")
    );
    shell.fails("bench lineer", "no workload has \"lineer\" in its name");
    shell.fails("bench add x=f32[2] y=f32[2] --seconds=-1", "--seconds");
    for (fields, cause) in [
        (r#""kind": "add", "rows": 1"#, "a: the field \"hidden\" is missing"),
        (r#""kind": "add", "rows": 1, "hidden": -1"#, "hidden: expected a whole number"),
        (r#""kind": "add", "rows": 1, "hidden": 1, "heads": 1"#, "has no field \"heads\""),
        (r#""kind": "sum""#, "kind: expected add,"),
        (r#""kind": "add", "rows": 1.5, "hidden": 1"#, "rows: expected a whole number"),
        (r#""kind": "add", "rows": "4.000", "hidden": 1"#, "rows: expected a whole number"),
        (r#""kind": "add", "rows": null, "hidden": 1"#, "the field \"rows\" is missing"),
        (r#""kind": "add", "rows": 1, "hidden": 1, "rows": 2"#, "\"rows\" is given twice at line 1"),
        (r#""kind": "add", "rows": 1, "hidden": 1, "Rows": null"#, "\"rows\" is given twice"),
        (r#""kind": "add", "rows": 1, "hidden": 1, "NAME": "b""#, "\"name\" is given twice"),
    ] {
        fs::write(shell.path("bad.json"), format!(r#"[{{"name": "a", "dtype": "f32", {fields}}}]"#)).unwrap();
        shell.fails("bench --workloads bad.json", cause);
    }
}

#[test]
fn bench_times_block_formats() {
    let shell = Shell::new();
    let write = |workloads: Value| fs::write(shell.path("mine.json"), workloads.to_string()).unwrap();
    let dense = json!({
        "name": "dense", "kind": "linear", "dtype": "f32", "rows": 1, "inner": 1024, "columns": 256
    });
    let moe = json!({
        "name": "moe", "kind": "moe", "dtype": "bf16", "quant": "Q8_0", "rows": 1, "hidden": 256,
        "intermediate": 160, "experts": 4, "top_k": 2
    });
    write(json!([dense, moe]));

    let report = shell.json("bench --workloads mine.json --quant q4_k --seconds 0 --hot");
    let expected = [(1024.0 * 256.0, 4.5), (2.0 * 3.0 * 256.0 * 160.0, 8.5)];
    for (index, (weights, bits)) in expected.into_iter().enumerate() {
        let row = &report["rows"][index];
        assert_eq!(row["flops"], json!(2.0 * weights));
        let over_blocks = row["bytes"].as_f64().unwrap() / (weights * bits / 8.0);
        assert!((1.0..1.15).contains(&over_blocks), "{row}");
    }

    let call = "bench linear x=f32[1,96] weight=f32[16,96]";
    shell.fails(&format!("{call} --quant q4_k"), "weight: q4_k needs a K that is a multiple of 256");
    shell.fails(&format!("{call} --quant q9"), "got \"q9\"; the block formats are ");
    let mut grouped = moe;
    grouped["group_size"] = json!(32);
    write(json!([grouped]));
    shell.fails("bench --workloads mine.json", "group_size: q8_0 has groups of its own");
}

#[test]
fn workloads_may_be_written_loosely() {
    let shell = Shell::new();
    let calls = |text: &str| {
        fs::write(shell.path("mine.json"), text).unwrap();
        let report = shell.json("bench --workloads mine.json --seconds 0 --hot");
        let call = |row: &Value| ["name", "operator", "arguments", "packing"].map(|field| row[field].clone());
        report["rows"].as_array().unwrap().iter().map(call).collect::<Vec<_>>()
    };
    let strict = r#"[
        {"name": "a", "kind": "ffn", "dtype": "bf16", "rows": 3, "hidden": 100, "intermediate": 8},
        {"name": "7", "kind": "moe", "dtype": "f16", "rows": 1, "hidden": 64, "intermediate": 64, "experts": 4,
         "top_k": 2, "quant": "int4", "group_size": 32},
        {"name": "c", "kind": "attention", "dtype": "f32", "batch": 1, "queries": 2, "keys": 3, "heads": 2,
         "kv_heads": 1, "head_size": 8, "causal": true},
        {"name": "d", "kind": "paged", "dtype": "f32", "batch": 3, "keys": 9, "heads": 2, "kv_heads": 1,
         "head_size": 8, "page_size": 4}
    ]"#;
    let loose = r#"[
        {"Name": "a", "KIND": "gated_ffn", "DType": "torch.bfloat16", "rows": 3.0, "hidden": 1e2,
         "intermediate": " 8", "quant": null, "group_size": null, "experts": null, "heads": ""},
        {"name": 7, "kind": "Fused-MoE", "dtype": "fp16", "rows": 1, "hidden": 64, "intermediate": 64, "experts": 4,
         "Top K": 2, "quant": "int4", "group_size": 32.0},
        {"name": "c", "kind": "attention", "dtype": "float", "batch": 1, "queries": 2, "keys": 3, "heads": 2,
         "kv-heads": 1, "head_size": 8, "causal": "True", "quant": "None"},
        {"name": "d", "kind": "paged_attention", "dtype": "f32", "batch": 3, "keys": 9, "heads": 2, "kv_heads": 1,
         "head_size": 8, "page_size": 4}
    ]"#;
    assert_eq!(calls(loose), calls(strict));
}

#[test]
fn a_row_reaches_a_pipe_before_the_next_is_measured() {
    let shell = Shell::new();
    let workload = |name: &str, rows: u32| json!({ "name": name, "kind": "add", "dtype": "f32", "rows": rows, "hidden": rows });
    // No machine has the memory for the second, so the first row cannot have waited for it.
    fs::write(shell.path("two.json"), json!([workload("first", 1), workload("vast", 1 << 28)]).to_string())
        .unwrap();
    let line = "bench --workloads two.json --seconds 0";
    let has_row = |text: &[u8]| text.lines().any(|line| line.unwrap().starts_with("first "));
    let text = shell.run(line);
    assert!(text.status.code() == Some(1) && has_row(&text.stdout), "{text:?}");
    let json = shell.run(&format!("{line} --json"));
    assert!(json.stdout.is_empty() && has_row(&json.stderr), "{json:?}");

    // With nobody to read it, the run ends after the first row.
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(shell.command(line).stdout(writer).status().unwrap().success());
}

#[test]
fn tensors_that_are_empty_but_vast_take_no_time() {
    let shell = Shell::new();
    for call in [
        "add x=f32[1000000000000,0] y=f32[1,0]",
        "linear x=f32[1000000000000,0] weight=f32[0,0]",
        "attention q=f32[0,1,1000000000000,8] k=f32[0,1,4,8] v=f32[0,1,4,8] causal=true",
    ] {
        let report = shell.json(&format!("bench {call} --seconds 0"));
        assert_eq!(
            [&report["rows"][0]["flops"], &report["rows"][0]["checked"]],
            [&json!(0.0), &json!("samples")]
        );
        shell.text(&format!("run {call} -o out"));
    }
}
