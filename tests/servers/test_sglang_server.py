"""Real SGLang servers on the CPU, asked over HTTP."""

import importlib.util
import sys

import pytest
import torch

import tiny_models

if importlib.util.find_spec("sglang") is None or torch.cuda.is_available():
    pytest.skip("needs SGLang on a machine without a GPU", allow_module_level=True)

from servers import serving
from servers.agreement import assert_agrees
from servers.served_models import SOURCES, prompts, write_adapter

_COMMAND = (
    *(sys.executable, "-m", "sglang.launch_server", "--device=cpu"),
    *("--attention-backend=torch_native", "--grammar-backend=none", "--disable-overlap-schedule"),
    *("--context-length=64", "--max-total-tokens=256", "--skip-server-warmup"),
)
_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # Or each rank would need a NUMA node.
    "SGLANG_HOST_IP": serving.HOST,
    "TORCHDYNAMO_DISABLE": "1",  # SGLang compiles small helpers, which takes long.
}


class Server(serving.Server):
    def complete(self, prompts, adapters=None):
        request = {
            "input_ids": prompts,
            "lora_path": adapters,
            "sampling_params": {
                "max_new_tokens": serving.DECODED,
                "ignore_eos": True,
                "temperature": 0,
            },
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": serving.BEST,
        }
        response = self.client.post("/generate", json=request)
        assert response.is_success, f"{response.text}\n{self.log()}"
        answers = []
        for prompt, reply in zip(prompts, response.json(), strict=True):
            facts = reply["meta_info"]
            places = facts["input_top_logprobs"][1:] + facts["output_top_logprobs"]
            candidates = [{token: value for value, token, _ in place} for place in places]
            answers.append(serving.Answer(prompt + reply["output_ids"], candidates))
        return answers


def as_minimax(folder):
    """Respell MXFP8, for which SGLang would pick an expert runner of Blackwell's."""
    tensors, config = tiny_models.read(folder)
    renamed = {name.replace("weight_scale", "weight_scale_inv"): x for name, x in tensors.items()}
    wide = config["quantization_config"]["ignore"]
    scheme = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "ignored_layers": wide}
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    return tiny_models.write(folder, renamed, config | {"quantization_config": scheme})


@pytest.mark.parametrize(
    ("model", "format", "options", "layers"),
    [
        ("dense", "fp8-channel", [], "8 fp8-channel linear layers"),
        (
            "experts",
            "fp8-block",
            ["--tp-size=2", "--ep-size=2"],
            "4 fp8-block linear layers, 2 fp8-block expert layers",
        ),
        (
            "experts",
            "nvfp4",
            ["--tp-size=2"],
            "4 nvfp4 linear layers, 2 nvfp4 expert layers",
        ),
        (
            "cut-experts",
            "fp8-block",
            ["--tp-size=2"],
            "4 fp8-block linear layers, 2 fp8-block expert layers",
        ),
        ("experts", "mxfp8", [], "4 mxfp8 linear layers, 2 mxfp8 expert layers"),
    ],
    ids=["alone", "ep2", "tp2", "cut-blocks", "minimax"],
)
def test_the_server_agrees_with_our_loader(tmp_path, model, format, options, layers):
    source, folder = SOURCES[model](tmp_path / "wide"), tmp_path / "narrow"
    if format == "mxfp8":
        checkpoint = as_minimax(tiny_models.quantize(source, folder, format, "--for=narrowgemm"))
    else:
        readers = ("--for=sglang", "--for=narrowgemm")
        checkpoint = tiny_models.quantize(source, folder, format, *readers)
    command = (*_COMMAND, f"--model-path={checkpoint}", *options)
    log_file = tmp_path / "server.log"
    with serving.launch(Server, command, "sglang_plugin", _VARIABLES, log_file=log_file) as server:
        answers = server.complete(prompts(checkpoint))
    ranks = 2 if options else 1
    fused = "4 norms and 2 activations" if model == "dense" else "0 norms and 0 activations"
    assert sorted(server.report()) == [f"fused {fused}"] * ranks + [f"took {layers}"] * ranks
    assert len(server.gemms()) == ranks
    assert_agrees(answers, checkpoint)


@pytest.mark.parametrize(
    ("model", "options"),
    [("dense", ["--tp-size=2"]), ("experts", []), ("experts", ["--tp-size=2", "--ep-size=2"])],
    ids=["dense-tp2", "experts", "experts-ep2"],
)
def test_adapters_run_in_our_layers(tmp_path, model, options):
    source, readers = SOURCES[model](tmp_path / "wide"), ("--for=sglang", "--for=narrowgemm")
    # The dense model is a Llama, so this also shows that its scales load.
    checkpoint = tiny_models.quantize(source, tmp_path / "narrow", "fp8-block", *readers)
    adapters = {
        name: write_adapter(checkpoint, tmp_path / name, rank)
        for name, rank in (("one", 4), ("other", 12))
    }
    lora = ("--lora-paths", *(f"{name}={folder}" for name, folder in adapters.items()))
    command = (*_COMMAND, f"--model-path={checkpoint}", *options, *lora, "--max-device-loras=2")
    log_file, given = tmp_path / "server.log", prompts(checkpoint)
    with serving.launch(Server, command, "sglang_plugin", _VARIABLES, log_file=log_file) as server:
        # Each batch mixes two of the three, so they take turns in the two slots.
        batches = [(None, "one"), ("one", "other"), ("other", None)]
        answers = [server.complete(given, names) for names in batches]
    assert "took the adapters of our layers" in server.report()
    assert not any(line.startswith("left") and "layer" in line for line in server.report())
    assert "chunked_sgmv" not in server.log().rpartition("took the adapters")[2]
    for (name, _), (first, _), (_, second) in zip(
        batches, answers, answers[-1:] + answers[:-1], strict=True
    ):
        assert_agrees([first, second], checkpoint, adapters.get(name))
    with pytest.raises(AssertionError):
        assert_agrees([answers[1][0], answers[0][1]], checkpoint, adapters["other"])
