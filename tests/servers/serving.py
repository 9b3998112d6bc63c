"""Starts `vllm serve` on the CPU, and talks to it over HTTP."""

import collections
import contextlib
import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

HOST = "127.0.0.1"
PATIENCE = 900  # Seconds for a start, which may compile, or for an answer.
DECODED, BEST = 8, 16

_ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    # The model runner's Triton kernels are interpreted. Only with the empty list of devices
    # does vLLM accept a Triton that has no driver.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A lone worker stays in the engine's process.
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_SMALL = ("--max-model-len=64", "--max-num-seqs=4", "--kv-cache-memory-bytes=64M")
_RUN = ("run", "--force", "--log-level=debug", "--")
_GEMM = re.compile(r"narrowgemm\[(\d+)\]: .* N = (\d+), K = (\d+)(?: in (\d+) groups)?.* runs ")


@dataclasses.dataclass
class Answer:
    """A sequence, and for each token but the first, the log-probabilities of some candidates."""

    tokens: list[int]
    candidates: list[dict[int, float]]


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    client: httpx.Client
    log_file: Path

    def log(self):
        return self.log_file.read_text(errors="replace")

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return
            time.sleep(0.5)
        raise AssertionError(f"the server did not start:\n{self.log()}")

    def complete(self, prompts, model=None):
        """Decode greedily, with the prompts in one batch."""
        request = {
            "model": model,
            "prompt": prompts,
            "max_tokens": DECODED,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": BEST,
            "prompt_logprobs": BEST,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        response = self.client.post("/v1/completions", json=request)
        assert response.is_success, f"{response.text}\n{self.log()}"
        answers = []
        for prompt, choice in zip(prompts, response.json()["choices"], strict=True):
            candidates = [
                {int(token): facts["logprob"] for token, facts in place.items()}
                for place in choice["prompt_logprobs"][1:]
            ] + [
                {int(token.removeprefix("token_id:")): value for token, value in place.items()}
                for place in choice["logprobs"]["top_logprobs"]
            ]
            assert len(candidates) == len(prompt) - 1 + DECODED
            answers.append(Answer(prompt + choice["token_ids"], candidates))
        return answers

    def report(self):
        """The lines of the start-up report. At the level `debug`, each rank has its own."""
        return re.findall(r"(?m)narrowgemm\[\d+\]: (?:vLLM|SGLang) \d\S*: (.*)$", self.log())

    def gemms(self):
        """For each process, the N, K and groups of the GEMMs that the library has planned."""
        shapes = collections.defaultdict(set)
        for process, *sizes in _GEMM.findall(self.log()):
            shapes[process].add(tuple(int(size) for size in sizes if size))
        return list(shapes.values())

    def interrupt(self):
        """Press Ctrl-C, and return the exit status."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(PATIENCE)


def _free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def serve(model, *options, log_file, cache, stock=False):
    """Run a server under `narrowgemm run`, or as it comes. `cache` is vLLM's own folder."""
    command = (Path(sys.executable).with_name("vllm"), "serve", model, *_SMALL, *options)
    variables = {**_ON_THE_CPU, "VLLM_CACHE_ROOT": str(cache)}
    return launch(Server, command, "plugin", variables, log_file=log_file, stock=stock)


@contextlib.contextmanager
def launch(kind, command, plugin, variables, *, log_file, stock=False):
    """Give a `kind` of `Server` that answers. `plugin` names a folder beside this file."""
    port = _free_port()
    command = [
        *(() if stock else (sys.executable, "-m", "narrowgemm", *_RUN)),
        *(*command, f"--host={HOST}", f"--port={port}"),
    ]
    paths = (os.environ.get("PYTHONPATH"), str(Path(__file__).with_name(plugin)))
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with (
        log_file.open("a") as log,
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=PATIENCE, trust_env=False) as client,
        subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            server = kind(process, client, log_file)
            server.wait()
            yield server
        finally:
            # A kill would leave vLLM's shared memory behind.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
