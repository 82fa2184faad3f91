//! Runs the command, and makes and reads its files.

use std::fs;
use std::process::{Command, Output};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// A scratch folder to run the command in, and the options of `ulimit` to run it under.
pub struct Shell(TempDir, &'static str);

impl Shell {
    pub fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), "")
    }

    /// One that runs the command under these options of `ulimit`.
    pub fn limited(options: &'static str) -> Self {
        Self(Self::new().0, options)
    }

    /// The names in the folder, in order.
    pub fn files(&self) -> Vec<String> {
        let names = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    /// Words are separated by spaces, and `~` stands for a space within one. A command that hangs is ended.
    pub fn command(&self, line: &str) -> Command {
        let limit = if self.1.is_empty() { String::new() } else { format!("ulimit {} && ", self.1) };
        let mut command = Command::new("sh");
        command
            .arg("-c")
            .arg(format!(r#"{limit}exec timeout 600 "$0" "$@""#))
            .arg(env!("CARGO_BIN_EXE_opwright"));
        command.args(line.split(' ').map(|word| word.replace('~', " "))).current_dir(&self.0);
        command
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, cause: &str) {
        let output = self.run(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
            "{line}: {output:?}"
        );
        assert!(message.contains(cause), "{line}: {message}");
    }

    pub fn save(&self, file: &str, tensors: &[(&str, &[f32])]) {
        let views = tensors.iter().map(|(name, values)| {
            (name, TensorView::new(Dtype::F32, vec![1, values.len()], bytemuck::cast_slice(values)).unwrap())
        });
        fs::write(self.path(file), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// Writes a safetensors file of any header, which need not be valid.
    pub fn save_raw(&self, file: &str, header: &str, data: &[u8]) {
        fs::write(self.path(file), [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())
            .unwrap();
    }

    pub fn fifo(&self, name: &str) {
        assert!(Command::new("mkfifo").arg(self.path(name)).status().unwrap().success());
    }

    pub fn load<T: bytemuck::Pod>(&self, file: &str, name: &str) -> Vec<T> {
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

pub fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap()).collect()
}
