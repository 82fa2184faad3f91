//! The command, as a user runs it.
#![cfg(feature = "all")]

mod bench;
mod limits;
mod run;
mod shell;
mod verify;

use serde_json::json;

use crate::shell::{Shell, column};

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
    if !cfg!(feature = "cuda") {
        assert!(shell.text("info").contains("  none (this build has no GPU code)\n"));
    }
    shell.fails("info --isa sse9", "unknown instruction set");
}

#[test]
fn every_family_is_a_feature() {
    let manifest = include_str!("../../Cargo.toml");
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
        attention.starts_with("attention on ascend310p") && !attention.contains("tiling alone"),
        "{attention}"
    );
    let collective = shell.text("plan matmul_all_reduce x=f16[8,64] weight=f16[64,64] --soc ascend310p");
    assert!(collective.contains("tiling alone"), "{collective}");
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
    assert_eq!(
        column(&report["operators"], "name"),
        ["permute", "rope", "rope_in_place", "rope_backward", "rope_tables"]
    );
    assert!(shell.text("check unpermute").contains("1 of 1 operators passed on scalar"));
}

#[test]
fn a_dtype_may_be_spelled_in_any_usual_way() {
    let shell = Shell::new();
    for (dtype, spellings) in [
        ("f32", "fp32 FP32 float Float32 torch.float np.float32 ACL_FLOAT"),
        ("f16", "fp16 half torch.half torch.float16 numpy.float16 DT_FLOAT16"),
        ("bf16", "BF16 bfloat16 torch.bfloat16 jnp.bfloat16 ACL_BF16"),
        ("i32", "int int32 torch.int32"),
        ("i64", "long torch.long np.int64"),
    ] {
        for typed in spellings.split(' ') {
            let plan = shell.json(&format!("plan add x={typed}[4,4] y={dtype}[4,4]"));
            assert_eq!(plan["arguments"]["x"]["dtype"], dtype, "{typed}");
        }
    }
    for typed in ["fp64", "double", "fp8", "torch."] {
        shell.fails(&format!("plan add x={typed}[4] y=f32[4]"), "x: dtype: expected f32, f16, bf16");
    }
}
