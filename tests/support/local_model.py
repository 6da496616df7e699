"""A real model on loopback: SmolLM2-135M under llama.cpp, which speaks all three wire formats.

    with local_model() as server:
        model = OpenAICompatibleModel(server.model, base_url=f"{server.url}/v1")

`python -m tests.support.local_model` serves it by hand. The first use installs and downloads into a cache.
"""

import argparse
import http.client
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.support.conda import CACHE, programs

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "smol"
# The model's own template has no place for tools.
TEMPLATE = Path(__file__).with_name("local_model.jinja")
STARTUP_SECONDS = 120


@dataclass(frozen=True)
class LocalModel:
    """`url` has no path: the OpenAI formats need `/v1` after it."""

    url: str
    model: str = NAME


@contextmanager
def local_model(port: int = 0) -> Iterator[LocalModel]:
    """Serve the model, on a free port unless one is given."""
    program = programs(CACHE / "llama.cpp", "llama.cpp * cpu*") / "llama-server"
    with FileLock(CACHE / "local-model.lock"):
        weights = _weights()
    port = port or _free_port()
    command = [program, "--model", weights, "--alias", NAME, "--jinja", "--chat-template-file", TEMPLATE]
    command += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "4096", "--parallel", "1"]
    # Its threads spin while they wait for each other, so beside other tests one thread is the fastest.
    command += ["--threads", "1", "--temp", "0"]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.05)
            yield LocalModel(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def _weights() -> Path:
    path = CACHE / f"{WEIGHTS.partition('/')[2]}.gguf"
    if not path.exists():
        from huggingface_hub import snapshot_download

        from tests.support.to_gguf import FILES, convert

        partial = path.with_suffix(".partial")
        convert(Path(snapshot_download(WEIGHTS, allow_patterns=FILES)), partial)
        partial.replace(path)
    return path


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _healthy(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a small real model on loopback until Ctrl-C.")
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), local_model(arguments.port) as server:
        print(f"export OPENAI_COMPATIBLE_BASE_URL={server.url}/v1")
        print(f"# The model is openai-compatible:{server.model}. Ctrl-C stops it.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
