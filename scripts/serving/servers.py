"""Servers of OpenAI's protocol on the loopback, and a client for them."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.request import ProxyHandler, Request, build_opener

import psutil

ROOT = Path(__file__).parents[2]
#: Without these, vLLM would report its use, and look for its address beyond this machine.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
VLLM = [str(ROOT / "target/vllm/bin/vllm"), "serve"]
LLAMA_CPP = [str(ROOT / "target/ggml/server/bin/llama-server"), "--model"]

_PATIENCE = 600
_opener = build_opener(ProxyHandler({}))


class Server:
    def __init__(self, command: Sequence[object], variables: Mapping[str, str] = {}) -> None:
        """It starts at once. `wait` until it answers."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port: int = probe.getsockname()[1]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)],
            env={**os.environ, **PRIVATE, **variables},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def wait(self) -> Self:
        deadline = time.monotonic() + _PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), self.open("/health"):
                return self
            time.sleep(0.5)
        raise RuntimeError(f"the server has not started:\n{self.log()[-6000:]}")

    def open(self, path: str, body: Any = None) -> Any:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        return _opener.open(Request(f"http://127.0.0.1:{self.port}{path}", data, headers), timeout=_PATIENCE)

    def post(self, path: str, **body: Any) -> Any:
        with self.open(path, body) as reply:
            return json.load(reply)

    def stream(self, path: str, **body: Any) -> Iterator[Any]:
        """To close it early cancels the request."""
        with self.open(path, body | {"stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            processes = self.processes()
            self.process.terminate()
            for survivor in psutil.wait_procs(processes, 20)[1]:
                survivor.kill()
        self._log.close()
