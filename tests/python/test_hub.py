"""Checkpoints by their names on the hub, from a server on this machine that answers as it does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from gguf_files import VOCABULARY, add_byte_level, model_of, write

COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path):
    """Its folder of repositories, the files that were downloaded, and the variables for a client."""
    root, downloads = tmp_path / "hub", []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            headers = {"X-Repo-Commit": COMMIT}
            if parts[0] == "api":
                folder = root.joinpath(*parts[2:4])
                paths = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
                listing = [{"type": "file", "path": path, "size": 1, "oid": COMMIT} for path in paths]
                status, body = (
                    200,
                    json.dumps(listing if "tree" in parts else {"id": folder.name, "sha": COMMIT}).encode(),
                )
            elif (file := root.joinpath(*parts[:2], *parts[4:])).is_file():
                status, body = 200, file.read_bytes()
                headers["ETag"] = hashlib.sha1(body).hexdigest()
                downloads.extend([file.name] * (self.command == "GET"))
            else:
                status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
        }
        yield root, downloads, {**variables, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        server.shutdown()


def test_only_the_files_that_are_needed_are_downloaded(hub, fresh_python):
    root, downloads, variables = hub
    for folder in ("several/Q8_0", "one"):
        (root / "a" / folder).mkdir(parents=True)
    model = model_of("qwen2", vocab_size=VOCABULARY)
    write(model, root / "a/several/Q8_0/m.gguf", lambda name: "Q8_0", add_byte_level, split_max_tensors=20)
    write(model, root / "a/several/m-Q4_0.gguf", lambda name: "Q4_0")
    write(model, root / "a/one/only.gguf")
    (root / "a/one/mmproj.gguf").write_text("no model")
    model.save_pretrained(root / "a/floats")
    (root / "a/floats/also.gguf").write_text("not wanted")
    program = """
        import opwright
        try:
            opwright.from_pretrained("a/several")
        except ValueError as error:
            print(error)
        others = "a/one", "a/floats"
        for offline in (False, True):
            first = {"gguf_file": "Q8_0/m-00001-of-00002.gguf", "local_files_only": offline}
            print(len(opwright.load_tokenizer("a/several", **first)), end=" ")
            models = [opwright.from_pretrained("a/several", **first)]
            models += [opwright.from_pretrained(name, local_files_only=offline) for name in others]
            print(*(opwright.report(model).weights[0].format for model in models), sep=", ")
    """
    assert fresh_python(program, **variables).splitlines() == [
        "a/several has several models, so choose one with gguf_file. Its GGUF files are:",
        "  Q8_0/m-00001-of-00002.gguf",
        "  m-Q4_0.gguf",
        *[f"{VOCABULARY} q8_0, packed f32, packed f32"] * 2,
    ]
    parts = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert downloads == [*parts, "only.gguf", "config.json", "model.safetensors", "generation_config.json"]
