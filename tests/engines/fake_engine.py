"""An engine for the server benchmark that needs no torch. Its options say how it misbehaves."""

import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

OURS = "void ng::sm90::(anonymous namespace)::tile_kernel<3ul>(ng::sm90::Params)"
THEIRS = "void deep_gemm::sm90_fp8_gemm_1d2d_impl<128u>(float*)"
NORM = "triton_red_fused_add_rms_norm_0"


class Engine:
    vocabulary = 1000

    def __init__(self, model, *, sequences, tokens, context, cache_bytes, adapters, rank, options):
        self.options, self.adapters = options, adapters
        assert all(Path(each, "adapter_model.safetensors").is_file() for each in adapters)
        self.is_ours = os.environ["NARROWGEMM_ENGINES"] != "0" and not options.get("stand_aside")
        self.steps = 0
        assert Path(model, "config.json").is_file()
        assert "narrowgemm" not in sys.modules
        Path(os.environ["TRITON_CACHE_DIR"], "kernel").touch()
        helper = subprocess.Popen(["sleep", "600"])
        print(f"processes {os.getpid()} {helper.pid}")
        self._note("start")

    def _note(self, event):
        with Path(os.environ["EVENTS"]).open("a") as file:
            print(self.options.get("name", "engine"), event, file=file)
        if self.options.get("exit") == event:
            os._exit(3)
        if self.options.get("hang") == event:
            time.sleep(600)
        if self.options.get("raise") == event:
            raise MemoryError(f"no room to {event}")

    def facts(self):
        self._note("ready")
        layer = {"name": "mlp.down_proj", "count": 2, "kernel": "Fake", "ours": self.is_ours}
        return {
            "versions": {"fake": "1.2"},
            "layers": [layer],
            "room": self.options.get("room", True),
            "weights": self.options.get("weights", 7),
            **{"deep_gemm": True, "ue8m0": True, "flashinfer": False},
        }

    def prefill(self, prompt):
        self.steps += 1

    def decode(self, prompts, steps):
        self._note(f"decode-{steps}")
        in_use = {prompt[0] % len(self.adapters) for prompt in prompts if self.adapters}
        assert len(in_use) == min(len(self.adapters), len(prompts))
        for _ in range(steps):
            time.sleep(self.options.get("step_s", 0) * (1 + len(in_use)))
            self.steps += 1
            yield

    def score(self, prompts):
        self._note("score")
        return [[self._value(prompt, i) for i in range(1, len(prompt))] for prompt in prompts]

    def repeat(self, prompts, times):
        return [scores[-times:] for scores in self.score([x + x[:1] * times for x in prompts])]

    def _value(self, tokens, place):
        seed = tokens[place] + 1000 * place + 10**7 * (tokens[0] + self.options.get("seed", 0))
        return math.nan if self.options.get("nan") else random.Random(seed).gauss(-9, 2)

    def start_profile(self):
        self.steps = 0

    def stop_profile(self):
        kernels = {OURS if self.is_ours else THEIRS: (8, 120), NORM: (4, 30)}
        return [
            {"name": name, "launches": launches * self.steps, "us": us * self.steps}
            for name, (launches, us) in kernels.items()
        ]
