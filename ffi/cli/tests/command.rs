//! The command, as a user runs it.
#![cfg(feature = "all")]

use std::fs;
use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A scratch folder to run the command in.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    /// Words are separated by spaces, and `~` stands for a space within one.
    fn run(&self, line: &str) -> Output {
        let words = line.split(' ').map(|word| word.replace('~', " "));
        Command::new(env!("CARGO_BIN_EXE_opwright")).args(words).current_dir(&self.0).output().unwrap()
    }

    #[track_caller]
    fn text(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, cause: &str) {
        let output = self.run(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
            "{line}: {output:?}"
        );
        assert!(message.contains(cause), "{line}: {message}");
    }

    fn save(&self, file: &str, tensors: &[(&str, &[f32])]) {
        let views = tensors.iter().map(|(name, values)| {
            (name, TensorView::new(Dtype::F32, vec![1, values.len()], bytemuck::cast_slice(values)).unwrap())
        });
        fs::write(self.path(file), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    fn load<T: bytemuck::Pod>(&self, file: &str, name: &str) -> Vec<T> {
        let bytes = fs::read(self.path(file)).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        tensors
            .tensor(name)
            .unwrap()
            .data()
            .chunks(size_of::<T>())
            .map(bytemuck::pod_read_unaligned)
            .collect()
    }
}

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap()).collect()
}

#[test]
fn list_and_info_describe_this_build() {
    let shell = Shell::new();
    let names: Vec<_> = opwright::definitions().map(|definition| definition.name).collect();
    assert_eq!(column(&shell.json("list")["operators"], "name"), names);
    assert_eq!(shell.text("list").lines().count(), names.len());
    assert!(shell.text("list RMS-Norm").starts_with("rms_norm(x, weight, eps=1e-6) -> (out)"));
    assert!(column(&shell.json("list moe")["operators"], "name").contains(&"permute"));
    shell.fails("list ropes", "no operator \"ropes\"");

    let info = shell.json("info --isa Scalar --threads 3");
    assert_eq!(
        (&info["isa"], &info["threads"], &info["devices"]),
        (&json!("scalar"), &json!(3), &json!(["cpu"]))
    );
    assert!(info["gpus"] == json!([]) && info["gpu_problem"].is_string(), "{info}");
    shell.fails("info --isa sse9", "unknown instruction set");
}

#[test]
fn every_family_is_a_feature() {
    let manifest = include_str!("../Cargo.toml");
    for family in opwright::definitions().map(|definition| definition.family) {
        assert!(manifest.contains(&format!("\n{family} = [\"opwright/{family}\"")), "{family}");
    }
}

#[test]
fn plan_infers_shapes_for_a_machine_that_is_only_described() {
    let plan = Shell::new().json("plan route logits=bf16[1000000000,128] k=8 --threads 64 --isa avx2");
    assert_eq!(plan["outputs"]["ids"], json!({ "dtype": "i32", "shape": [1_000_000_000, 8] }));
    assert_eq!((&plan["isa"], &plan["phases"][0]["workers"]), (&json!("avx2"), &json!(64)));
}

#[test]
fn plan_describes_an_npu_that_is_not_here() {
    let (shell, linear) = (Shell::new(), "plan linear x=bf16[512,4096] weight=bf16[4096,4096]");
    let plan = shell.json(&format!("{linear} --soc Ascend910B3"));
    assert_eq!(
        (&plan["soc"], column(&plan["phases"], "kernel")),
        (&json!("ascend910b"), vec!["product", "finish"])
    );
    assert_eq!([&plan["phases"][0]["workers"], &plan["phases"][0]["blocks"]["L0C"]], [20, 128 << 10]);
    let attention = shell
        .text("plan attention q=f16[1,8,512,128] k=f16[1,2,512,128] v=f16[1,2,512,128] --soc ASCEND310P");
    assert!(
        attention.starts_with("attention on ascend310p") && attention.contains("tiling alone"),
        "{attention}"
    );
    shell.fails(&format!("{linear} --soc ascend310p"), "expected f16 for the cube unit of ascend310p");
    assert!(
        String::from_utf8_lossy(&shell.run(&format!("{linear} --soc h100")).stderr)
            .contains("ascend950 or kirinx90")
    );
}

#[test]
fn weights_may_be_packed_for_a_plan_or_into_a_file() {
    let shell = Shell::new();
    let kernel =
        |flag| shell.json(&format!("plan linear x=f32[1,64] weight=f32[64,64]{flag}"))["phases"][0].clone();
    assert_ne!(kernel(" --packed")["kernel"], kernel("")["kernel"]);

    shell.text("run pack weight=f32[2,2]:1,2,3,4 -o packed");
    shell.text("run linear x=f32[2]:10,1 weight=packed -i packed -o out");
    assert_eq!(shell.load::<f32>("out", "out"), [12.0, 34.0]);
    shell.text("run matmul_all_reduce x=f32[2]:1,10 weight=packed -i packed -o out");
    assert_eq!(shell.load::<f32>("out", "out"), [21.0, 43.0]);
}

#[test]
#[cfg(feature = "cann")]
fn an_output_that_is_a_list_is_saved_member_by_member() {
    let shell = Shell::new();
    let tensors = "x=f32[1,1]:2+f32[1,1]:3 weight=f32[1,1]:5+f32[1,1]:7 out=f32[1,1]+f32[1,1]";
    let options = "splitItem=0 groupType=-1 groupListType=0 actType=0";
    shell.text(&format!("run aclnnGroupedMatmulV5 {tensors} {options} -o out"));
    assert_eq!([shell.load::<f32>("out", "out.0"), shell.load("out", "out.1")], [[10.0], [21.0]]);
}

#[test]
fn arguments_may_be_typed_loosely() {
    let shell = Shell::new();
    assert_eq!(
        shell.json(
            "plan Route Logits~=~BFloat16[4~x~8] K=2 keep-groups=1 scoring=Sigmoid renormalize=True bias=None"
        ),
        shell.json("plan route logits=bf16[4,8] k=2 scoring=sigmoid renormalize=true"),
    );
}

#[test]
fn a_bad_argument_is_named() {
    let shell = Shell::new();
    for (arguments, cause) in [
        ("logits=f32[4,8]", "route: k: expected an integer of 0 or more, got none"),
        ("logits=f32[4,8] k=9", "route: k: expected 1 to 8"),
        ("logits=f32[4,8] k=two", "route: k: expected an integer of 0 or more, got \"two\""),
        ("logits=f32[4,8] k=1 k=2", "k is given twice"),
        ("logits=f32[4,8] k", "expected NAME=VALUE"),
        ("logits=f32[4,8] k=1 top=2", "no parameter is named \"top\""),
        ("logits=f32[4,8] k=1 scoring=tanh", "scoring: expected softmax or sigmoid"),
        ("logits=f32[4,8] k=1 bias=f32[7]", "route: bias: expected the shape [8], got f32[7]"),
        ("logits=i32[4,8] k=1", "route: logits: expected a tensor of f32, f16 or bf16, got i32[4, 8]"),
        ("logits=f64[4,8] k=1", "logits: dtype: expected"),
        ("logits=f32[4,-8] k=1", "expected an extent, got \"-8\""),
        ("logits=f32[4,8 k=1", "no closing bracket"),
        ("logits=f32[4,8]:1,2,3 k=1", "3 values cannot fill f32[4, 8]"),
        ("logits=i32[4,8]:0.5 k=1", "i32 cannot hold 0.5"),
        ("logits=f32[4,8]:3..3 k=1", "is empty"),
        ("logits=f32[4294967296,4294967296] k=1", "fits 63 bits"),
    ] {
        shell.fails(&format!("plan route {arguments}"), cause);
    }
}

#[test]
fn check_reports_each_operator_on_each_instruction_set() {
    let shell = Shell::new();
    let report = shell.json("check posembedding permute --isa scalar --seed 7");
    assert_eq!((&report["passed"], &report["isas"]), (&json!(true), &json!(["scalar"])));
    assert_eq!(column(&report["operators"], "name"), ["permute", "rope", "rope_in_place", "rope_backward"]);
    assert!(shell.text("check unpermute").contains("1 of 1 operators passed on scalar"));
}

#[test]
fn run_takes_tensors_by_name_and_may_replace_its_input() {
    let shell = Shell::new();
    shell.save("my data.safetensors", &[("X", &[1.0, 2.0]), ("layer.0.y", &[10.0, 20.0])]);
    let report = shell.json("run add y=layer.0.y alpha=2 -i my~data.safetensors -o my~data.safetensors");
    assert_eq!(report["outputs"], json!({ "out": { "dtype": "f32", "shape": [1, 2] } }));
    assert_eq!(shell.load::<f32>("my data.safetensors", "out"), [21.0, 42.0]);

    std::os::unix::fs::symlink("my data.safetensors", shell.path("link")).unwrap();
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
    assert_eq!(fs::read_dir(&shell.0).unwrap().count(), 5);
}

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
    ] {
        fs::write(shell.path("bad.json"), format!(r#"[{{"name": "a", "dtype": "f32", {fields}}}]"#)).unwrap();
        shell.fails("bench --workloads bad.json", cause);
    }
}
