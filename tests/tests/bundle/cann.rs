//! Programs written for CANN, against an installed tree.

use std::fmt::Write;
use std::fs;

use opwright::{DType, Definition, Draw, Kind, Layout, Param, Tensor, Value, View};
use opwright_installer::files_in;

use crate::support::{FULL, Run, Site};

const CPP: &[&str] = &["c++", "-std=c++17"];

fn passes(compiler: &[&str], client: &str) {
    let site = Site::with(&FULL);
    let program = site.compile(compiler, client, &site.tree(), &["opwright"]);
    assert_eq!(site.command(program).env("OPWRIGHT_NUM_THREADS", "3").ok(), "passed\n");
}

#[test]
fn the_runtime_serves_a_c99_program() {
    passes(&["cc", "-std=c99"], "cann_runtime.c");
}

#[test]
fn a_whole_layer_of_experts_runs() {
    passes(CPP, "cann_moe.cpp");
}

#[test]
fn prompts_are_prefilled_and_then_decoded_from_pages() {
    passes(CPP, "cann_decode.cpp");
}

#[test]
fn collectives_run_from_one_thread_or_from_one_for_each_rank() {
    passes(CPP, "cann_ranks.cpp");
}

#[test]
fn nothing_can_be_mistaken_for_part_of_cann() {
    let site = Site::with(&FULL);
    let mut libraries = files_in(&site.tree().join("op_api/lib")).unwrap();
    libraries.retain(|path| !path.to_string_lossy().starts_with("libopwright"));
    assert_eq!(libraries, [std::path::Path::new("libcust_opapi.so")]);

    let toolkit = Site::new();
    fs::create_dir_all(toolkit.root.join("vendors")).unwrap();
    toolkit
        .sh(&FULL)
        .arg("--join-cann")
        .env("ASCEND_OPP_PATH", &toolkit.root)
        .fails("would replace CANN's own aclnn");
    assert!(!toolkit.root.join("vendors/config.ini").exists() && !toolkit.tree().exists());
}

/// The input of `cann_calls.cpp`.
#[derive(Default)]
struct Script {
    text: String,
    data: Vec<u8>,
}

fn numbers<T: ToString>(values: &[T]) -> String {
    values.iter().fold(values.len().to_string(), |text, value| text + " " + &value.to_string())
}

impl Script {
    /// Adds a case, and returns where each tensor that it writes is in the data.
    fn add(&mut self, definition: &Definition, args: &[Value<Tensor>]) -> Vec<(usize, Layout)> {
        let (mut lines, mut written, start) = (String::new(), Vec::new(), self.data.len());
        let named =
            |name: &str| definition.params.iter().zip(args).find(|(param, _)| param.name.starts_with(name));
        for (param, value) in definition.params.iter().zip(args) {
            let (kind, text, ints) = match value {
                Value::Absent => ("null", "-".into(), &[][..]),
                Value::Tensor(_) => ("tensor", "-".into(), &[][..]),
                Value::Tensors(_) => ("list", "-".into(), &[][..]),
                Value::Ints(ints) => ("array", "-".into(), &ints[..]),
                Value::Int(int) => ("int", int.to_string(), &[][..]),
                Value::Float(float) => ("float", float.to_string(), &[][..]),
                Value::Bool(flag) => ("bool", u8::from(*flag).to_string(), &[][..]),
                Value::Choice(name) => ("text", format!(":{name}"), &[][..]),
                _ => ("group", "-".into(), &[][..]),
            };
            let scalar = if param.kind == Kind::Scalar { "scalar-" } else { "" };
            let required = param.default.is_none()
                && !matches!(param.kind, Kind::Int | Kind::Count | Kind::Float | Kind::Bool);
            let is_unused = param.is_placeholder(value.tensors().iter().map(|tensor| tensor.shape()));
            let takes_placeholders = [&[][..], &[0]].into_iter().any(|shape| param.is_placeholder([shape]));
            write!(
                lines,
                "{} {} {} {} {scalar}{kind} {text} {} {}",
                param.name,
                u8::from(required),
                u8::from(is_unused),
                u8::from(takes_placeholders && !param.kind.is_list()),
                numbers(ints),
                value.tensors().len()
            )
            .unwrap();
            for (member, tensor) in value.tensors().iter().enumerate() {
                if matches!(param.kind, Kind::Updated(_)) {
                    written.push((self.data.len(), *tensor.layout()));
                }
                let scales = named(&param.name.replace("weight", "antiquantScale"))
                    .and_then(|(_, scales)| scales.tensors().get(member));
                let rows = match named("sparseMode") {
                    Some((_, Value::Int(6))) => Some(3072),
                    Some((_, Value::Int(2..=4 | 7 | 8))) => Some(2048),
                    _ => None,
                };
                let template = rows
                    .filter(|_| param.name.starts_with("attenMask") && tensor.is_empty())
                    .map(|rows| Tensor::zeros(DType::Bool, &[rows, 2048]).unwrap());
                lines += &self.describe(param, template.as_ref().unwrap_or(tensor), scales, start);
            }
            lines.push('\n');
        }
        write!(self.text, "{} {} {}\n{lines}", definition.name, self.data.len() - start, args.len()).unwrap();
        written
    }

    /// Stores a tensor, and describes it in CANN's own storage form if it has one.
    fn describe(&mut self, param: &Param, tensor: &Tensor, scales: Option<&Tensor>, start: usize) -> String {
        let (coded, rank) = (param.kind.accepts().unwrap().coded, tensor.rank());
        let (mut data_type, mut format, mut stored) =
            (opwright_abi::data_type(tensor.dtype()), 2, tensor.view().to_tensor().unwrap());
        let (mut dims, mut strides) = (tensor.shape().to_vec(), tensor.strides().to_vec());
        match tensor.dtype() {
            DType::I64 if coded => data_type = 10,
            DType::I8 | DType::F16 | DType::Bf16 if coded && rank > 3 => {
                format = 29;
                // A stack keeps the axes of its tiles, and a single matrix is described as what it stands for.
                if let [across, down, rows, columns] = dims[..] {
                    (dims, strides) =
                        (vec![down * rows, across * columns], vec![(across * columns) as isize, 1]);
                }
            }
            DType::U8 if coded => {
                let transposed = scales.is_some_and(|scales| scales.width() == tensor.width());
                if transposed {
                    stored = tensor.view().transpose(rank - 2, rank - 1).unwrap().to_tensor().unwrap();
                    strides[rank - 1] = dims[rank - 2] as isize;
                }
                let paired = rank - 1 - usize::from(transposed);
                strides.iter_mut().for_each(|stride| *stride *= 2);
                (data_type, dims[paired], strides[paired]) = (29, 2 * dims[paired], 1);
            }
            _ => {}
        }
        let offset = self.data.len() - start;
        self.data.extend(stored.as_bytes());
        format!(" {data_type} {format} {offset} {} {} {}", stored.bytes(), numbers(&dims), numbers(&strides))
    }
}

#[test]
fn every_entry_point_matches_its_reference_and_refuses_what_is_wrong() {
    let (mut script, mut cases) = (Script::default(), Vec::new());
    let entry_points = || opwright::definitions().filter(|definition| definition.entry_point.is_some());
    for definition in entry_points() {
        for sample in DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, 3))) {
            let expected = definition
                .reference(&Vec::from_iter(sample.iter().map(|value| value.map(Tensor::view))))
                .unwrap();
            cases.push((format!("{definition:?} of {sample:?}"), script.add(definition, &sample), expected));
        }
    }
    let site = Site::with(&FULL);
    fs::write(site.path("cases.txt"), script.text).unwrap();
    fs::write(site.path("data.bin"), script.data).unwrap();
    assert_eq!(
        site.command(site.compile(CPP, "cann_calls.cpp", &site.tree(), &["opwright"])).ok(),
        format!("{} entry points\n", entry_points().count())
    );

    let results = fs::read(site.path("results.bin")).unwrap();
    for (case, written, expected) in cases {
        assert!(!written.is_empty() && written.len() == expected.len(), "{case}");
        for ((offset, layout), expected) in written.into_iter().zip(expected) {
            let got = View::from_bytes(&results[offset..], layout).unwrap().to_f64();
            let wrong =
                got.iter().zip(&expected).find(|(got, expected)| !expected.admits(**got, layout.dtype()));
            assert!(got.len() == expected.len() && wrong.is_none(), "{case}: {wrong:?}");
        }
    }
}
