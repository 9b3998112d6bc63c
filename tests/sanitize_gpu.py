"""Runs every GPU kernel variant under compute-sanitizer's tools, and fails on any finding.

A variant is a kernel with the types and the parameters that select its compiled code. Each runs
once, and once more with K split, with multicast, with its operands swapped and balanced where it
can. Results are checked as well.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import narrowgemm as ng
from operands import OUT_DTYPES, token_major
from random_calls import random_call
from recipes import HALVES, SCALINGS
from sweep import GATED, LAYER_LOOP, family_of
from trials import LAYERS, launch, moved, offered

TOOLS = ("memcheck", "racecheck", "synccheck")
OPTIONS = ["--kernel-name", "kns=_ZN2ng", "--print-limit", "6", "--show-backtrace", "device"]
OPTIONS += ["--launch-timeout", "0"]  # Many processes that import torch at once are slow to start.
# torch's start-up makes calls that may fail, and the library checks the status of each of its own.
MEMCHECK_OPTIONS = ["--report-api-errors", "no", "--padding", "256"]
# The tool counts too few barriers in a kernel whose lanes each initialise one.
SYNCCHECK_OPTIONS = ["--num-cuda-barriers", "128"]
CLEAN = re.compile(r"=+ (ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards displayed.*)")

COMPILED_PARAMETERS = (
    "tokens",
    "rows",
    "columns",
    "depth",
    "chunks",
    "vector",
    "blocks",
    "experts",
)
COMPILED_CHOICES = ("dtype", "out", "granularity", "k", "scaling", "interleaved")
PLAIN = {"n": 200, "k": 528, "rank": 40, "groups": 3, "segments": 3, "batch": (), "heads": ()}
PLAIN |= {"out": torch.bfloat16, "k_offset": 0, "all_tokens": True, "first_expert": 0}
PLAIN |= dict.fromkeys(("broadcast", "per_row", "x_ue8m0", "w_ue8m0", "wild", "fast"), False)


def _grid(operator, tokens, **axes):
    return [
        (operator, tokens, dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]


# An operator, numbers of tokens, and the choices that lead to other code.
_TOKENS, _BOTH = (13, 37, 77, 141, 270), (False, True)
_NVFP4 = {"k": (1056,), "x_layout": ("128x4",), "w_layout": ("128x4",)}
_GROUPED_NVFP4 = _NVFP4 | {"expected_rows": (0,)}
_BY_32 = ("mxfp4_bf16", "mxfp4_fp16", "int4_bf16", "int4_fp16", "mxfp4_fp8")
_INT4 = {"group_size": (32,), "scale_dtype": HALVES[1:], "zero_points": (True,)}
_DENSE = {"grouping": ("dense",), "expected_rows": (0,)}
_LAYER = {"token_major": (True,), "addend": (None,), "in_place": (False,), "n_offset": (0,)}
_SWIGLU = {"function": ("swiglu",), "limit": (False,)}
_EXPERTS = {"dtype": (torch.bfloat16,), "top_k": (2,), "mapped": (False,), "expected_rows": (0,)}
_GATED = {"function": ("swiglu",), "interleaved": (False,), "gate_up_bias": (False,)}
_GATED |= {"weigh_input": (False,)}
_DECODE = {"pair": ("block", "row"), "k": (1168,), "n_offset": (0,), "activations": (0,)}
_DECODE |= {"static": (False,), "dtype": HALVES[:1]}
_UNSORTED = _EXPERTS | {"format": ("block", "row"), "n": (288,), "k": (544,), "n_offset": (0,)}
_UNSORTED |= {"down_bias": (None,), "weigh_input": (False,), "static": (False,), "wild": (True,)}
# Only these families run the forms of these operators.
_FUSING = dict.fromkeys(("linear", "norm_linear", "activation_linear"), (LAYER_LOOP,))
_FUSING |= dict.fromkeys(LAYERS, (GATED, LAYER_LOOP))
EVERY_VARIANT = [
    *_grid("fp8_block_gemm", _TOKENS, per_row=_BOTH, k_offset=(0, 64)),
    # Two SMs must share an odd number of tiles.
    *_grid("fp8_block_gemm", (530,), n=(90,)),
    *_grid("fp8_scaled_gemm", _TOKENS, fast=_BOTH),
    *_grid("gemm", _TOKENS, dtype=HALVES),
    # The skinny kernels take one tile of tokens, and only a long K laps their rings.
    *_grid("gemm", (13, 5), dtype=HALVES, k=(4624,)),
    *_grid("nvfp4_gemm", _TOKENS, dtype=(torch.uint8, *HALVES), **_NVFP4),
    *_grid("matmul", _TOKENS, pair=("w4_bf16", "nvfp4"), grouping=("offsets",), **_GROUPED_NVFP4),
    *_grid("matmul", _TOKENS, pair=_BY_32, grouping=("dense",), **_GROUPED_NVFP4, **_INT4),
    *_grid("matmul", _TOKENS, pair=("block32",), height=(1, 32), k=(1184,), **_DENSE),
    *_grid("matmul", _TOKENS, pair=("block32",), height=(1,), k=(1152,), w_ue8m0=(True,), **_DENSE),
    *_grid("quantize_fp8", (5,), dtype=OUT_DTYPES, granularity=("row",), k=(528, 33000)),
    *_grid("quantize_fp8", (13,), dtype=OUT_DTYPES, granularity=("tensor",)),
    *_grid("quantize_fp8", (130,), dtype=HALVES[:1], granularity=("block", "group")),
    *_grid("rms_norm", (13,), dtype=HALVES, scaling=SCALINGS, add=(True,), weight=OUT_DTYPES[-1:]),
    *_grid("activate", (13,), dtype=HALVES, scaling=SCALINGS, **_SWIGLU, interleaved=_BOTH),
    *_grid("rms_norm", (3,), dtype=OUT_DTYPES, scaling=("row",), k=(4099,)),
    *_grid(
        "route", (13,), n=(264,), top_k=(22,), groups=(8,), selection_bias=(True,), router=(False,)
    ),
    *_grid("dequantize_fp8", (13,), out=OUT_DTYPES),
    *_grid("quantize_nvfp4", (13,), dtype=OUT_DTYPES),
    *_grid("dequantize_nvfp4", (13,), out=OUT_DTYPES),
    *_grid("convert_nvfp4_scales", (13,)),
    *_grid("lora_shrink", (77, 141), dtype=HALVES, slices=(2,), k=(1096, 259)),
    *_grid("lora_expand", (77, 141), dtype=HALVES, slices=(2,)),
    *_grid("lora_lookup", (141,), permuted=(True,)),
    # The dense loop's rings are deep.
    *_grid("fp8_block_gemm", _TOKENS, k=(1168,), **_LAYER),
    # A layer's forms are for the kernels that apply its activation.
    *_grid("mlp", _TOKENS, format=("block", "row"), n=(512,), k=(1168,), add_input=(True,)),
    *_grid("moe", (330,), format=("block",), n=(256,), k=(1152,), **_EXPERTS, **_GATED),
    # The layer loop has code for each step and each role.
    *_grid("linear", (13, 5), **_DECODE),
    *_grid("norm_linear", (13, 5), **_DECODE, add=(True,)),
    *_grid("activation_linear", (13, 5), **_DECODE),
    *_grid("moe", (13, 5), **_UNSORTED),
]
# These are for the kernels around a product, so one variant of each family does.
_WILD, _INDICES = (True,), (torch.int32, torch.int64)
EACH_FAMILY = [
    *_grid("fp8_block_gemm", (77,), x_ue8m0=(True,), w_ue8m0=(True,), n=(131,)),
    *_grid("fp8_grouped_gemm", (77,), grouping=("offsets", "counts"), wild=_WILD),
    # Tiles of several heights, over more than one slot of scales.
    *_grid("fp8_grouped_gemm", (900,), grouping=("offsets",), groups=(5,), k=(1168,)),
    *_grid("fp8_grouped_gemm", (37,), grouping=("indices",), index=_INDICES, wild=_WILD),
    *_grid(
        "matmul", (37,), pair=("bf16", "row", "block32"), grouping=("offsets",), expected_rows=(0,)
    ),
    *_grid(
        "matmul",
        (37,),
        pair=("w4_fp16",),
        grouping=("counts", "indices"),
        wild=_WILD,
        **_GROUPED_NVFP4,
    ),
    # Gathered scales, a word that two stages share, and a stage that K ends in.
    *_grid(
        "matmul",
        (37,),
        pair=_BY_32[::2],
        grouping=("offsets",),
        expected_rows=(0,),
        k=(1152,),
        w_layout=("8x4",),
        **_INT4 | {"group_size": (128,)},
    ),
]
PLANNED = [
    ("fp8_experts", (13,), {"dtype": dtype, "out": dtype, "n": 80, "k": 144, "top_k": 2})
    for dtype in OUT_DTYPES
]
PLANNED += [
    ("moe", (tokens,), {"format": format, "dtype": dtype, "n": 96, "k": 160, "w_layout": "128x4"})
    for format, dtype, tokens in (
        *(("nvfp4", dtype, 13) for dtype in OUT_DTYPES),
        ("nvfp4", torch.bfloat16, 141),
        ("row", torch.bfloat16, 13),
        (torch.bfloat16, torch.bfloat16, 13),
    )
]
PLANNED += [
    (operator, (13,), {"pair": pair, "n": 80, "k": 144, "activations": 0, "static": False})
    for operator in ("linear", "norm_linear", "activation_linear")
    for pair in ("block", "row", "nvfp4")
]
PLANNED += [("mlp", (13,), {"format": format, "n": 96, "k": 160}) for format in ("block", "nvfp4")]
PLANNED += [
    (
        "moe",
        (13,),
        {"format": "block", "first_expert": 0, "mapped": True, "wild": True, "n": 96, "k": 160},
    )
]
_OPTIONS = {"n": 96, "k": 160, "top_k": 9, "down_bias": torch.float32, "addend": torch.bfloat16}
PLANNED += [
    ("moe", (tokens,), _OPTIONS | {"format": format, "function": function, **choices})
    for format, function, tokens, choices in (
        ("block", "gpt-oss", 300, {"interleaved": True, "gate_up_bias": True}),
        ("block", "relu2", 13, {"weigh_input": True, "n": 75, "k": 131}),
        ("row", "situ", 13, {"static": True}),
        ("row", "geglu", 141, {"static": False, "weigh_input": True}),
    )
]
PLANNED += [
    ("route", (13,), {"n": 70, "groups": 1, "shared": 1, "router": True, "k": 64, **choices})
    for choices in (
        {"table": True, "wild": True},
        {"table": False, "scoring": "softmax", "renormalize": False, "top_k": 40},
    )
]
_ADAPTED = {"n": 96, "k": 160, "adapted": ("gate_up", "down")}
PLANNED += [
    ("lora_linear", (13,), {"pair": "block", "n": 80, "k": 144}),
    ("lora_mlp", (13,), _ADAPTED | {"format": "block"}),
    *(("lora_moe", (13,), _ADAPTED | {"format": "block", "dtype": x}) for x in OUT_DTYPES),
    ("lora_moe", (300,), _ADAPTED | {"format": "nvfp4", "top_k": 3}),
]
FORMS = EVERY_VARIANT + EACH_FAMILY + PLANNED


class Job(NamedTuple):
    form: int
    tokens: int
    num_sms: int
    label: str | None
    variant: str
    feature: str


@functools.cache
def call_of(form, tokens):
    operator, _, choices = FORMS[form]
    return random_call(form, operator, **PLAIN | choices | {"m": tokens})


def arguments_of(call, device):
    arguments = moved(call, device)
    if call.draw.named.get("token_major"):
        arguments["x_scale"] = token_major(call.arguments["x_scale"], device)
    return arguments


def _classify(form, label):
    """The variant, the feature that the configuration adds, and the tokens of its tile."""
    operator, _, choices = FORMS[form]
    kernel, _, rest = label.partition(":")
    values = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", rest)}
    feature = "split" if values.get("split", 1) > 1 else ""
    if values.get("cluster_m", 1) * values.get("cluster_n", 1) > 1 or values.get("multicast"):
        feature = "multicast"
    feature = next((name for name in ("swapped", "balanced") if values.get(name)), feature)
    if form >= len(EVERY_VARIANT):
        loop = re.match(r"[^_]+(_nvfp4(?=_[ts]))?_[^_]+", kernel)[0]
        return f"{loop} {operator} {choices}", "", 0
    if family_of(kernel) == LAYER_LOOP:
        return f"{kernel} {operator} {rest[rest.index('quantises') :]}", feature, 0
    if tile := re.search(r"_(\d+)x\d+", kernel):
        packed = " on packed x" if choices.get("dtype") == torch.uint8 else ""
        return kernel + packed + " in groups" * (operator == "matmul"), feature, int(tile[1])
    parts = [f"{name}={values[name]}" for name in COMPILED_PARAMETERS if name in values]
    if operator == "lora_expand":
        parts = []
    parts += [str(choices[name]) for name in COMPILED_CHOICES if name in choices]
    return " ".join([kernel, operator, *parts]), feature, values.get("tokens", 0)


def _quantising(operator, call, kernel, device):
    """Unforced, the planner offers these with only one split of K."""
    forced = launch, operator, arguments_of(call, "cpu"), f"{kernel}:quantises=1"
    try:
        return [each.label for each in ng.explain(*forced, device=device).candidates]
    except ng.UnsupportedError:
        return []


def plan(device):
    """Each variant's smallest call that fills more than one of its tiles, or else its largest."""
    jobs, settled = {}, set()
    for form, (operator, counts, _) in enumerate(EVERY_VARIANT + EACH_FAMILY):
        # On two SMs a block takes several tiles in turn, and laps its ring.
        for num_sms, tokens in itertools.product((2, 0), counts):
            with ng.configure(num_sms=num_sms):
                labels = offered(operator, arguments_of(call_of(form, tokens), "cpu"), device)
                for kernel in [each for each in labels if family_of(each) == LAYER_LOOP]:
                    labels[kernel] += _quantising(operator, call_of(form, tokens), kernel, device)
            for label in itertools.chain(*labels.values()):
                if operator in _FUSING and family_of(label) not in _FUSING[operator]:
                    continue
                variant, feature, tile = _classify(form, label)
                if (variant, feature) not in settled:
                    jobs[variant, feature] = Job(form, tokens, num_sms, label, variant, feature)
                    if tokens > tile:
                        settled.add((variant, feature))
    for form in range(len(FORMS) - len(PLANNED), len(FORMS)):
        operator, (tokens,), choices = FORMS[form]
        jobs[form] = Job(form, tokens, 0, None, f"{operator} of {tokens} tokens {choices}", "")
    # If time runs out, every variant has had a turn before any has had two.
    return sorted(jobs.values(), key=lambda job: job.feature != "")


def unreached(jobs, device):
    capability = ng.device_info(device).capability
    reached = {job.label.partition(":")[0] for job in jobs if job.label}
    return [
        kernel.name
        for kernel in ng.kernels()
        if kernel.built and kernel.min_capability <= capability <= kernel.max_capability
        if kernel.name not in reached
    ]


def work(jobs, device):
    """Only copies and the library's kernels run on the device."""
    for job in jobs:
        print("start", job.label, "for", job.variant, flush=True)
        call = call_of(job.form, job.tokens)
        arguments = arguments_of(call, device)
        with ng.configure(num_sms=job.num_sms):
            launch(call.operator, arguments, job.label)
        fault = call.fault({name: arguments[name].cpu() for name in call.expected})
        print(f"wrong {fault}" if fault else f"done {job.variant}", flush=True)


def read_past_the_end():
    """Shows that memcheck is watching our kernels, since watching none would be clean too."""
    x = torch.ones(4, 256).cuda()
    x.untyped_storage().resize_(x.nbytes - 16)
    ng.quantize_fp8(x, "row")
    torch.cuda.synchronize()


def _sanitize(tool, shards, options):
    """Runs a process for each shard at once, and returns their statuses and outputs."""
    command = [options.sanitizer, "--tool", tool, *OPTIONS, *options.extra]
    command += MEMCHECK_OPTIONS if tool == "memcheck" else []
    command += SYNCCHECK_OPTIONS if tool == "synccheck" else []
    # Without torch's cache each tensor is an allocation of its own, whose ends the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    deadline = time.monotonic() + options.timeout
    with contextlib.ExitStack() as stack:
        running = []
        for shard in shards:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                [*command, sys.executable, __file__, "--shard", json.dumps(shard)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
            stack.callback(_stop, process)
            running.append((process, log))
        results = []
        for process, log in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            status = process.poll()
            _stop(process)
            log.seek(0)
            results.append((status, log.read().splitlines()))
        return results


def _stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def findings(status, lines):
    """What is amiss in a shard's output, with the call that was running."""
    found, running = [], "start-up"
    for line in lines:
        if line.startswith("start "):
            running = line.removeprefix("start ")
        elif line.startswith("wrong "):
            found.append(f"{running}: {line}")
        elif re.match("=+ +(?!COMPUTE-SANITIZER)\\S", line) and not CLEAN.fullmatch(line):
            found.append(line)
    if status is None:
        found.append(f"out of time in {running}")
    elif status or not any(map(CLEAN.fullmatch, lines)):
        last = [line for line in lines if not line.startswith(("=", "start ", "done "))][-3:]
        found += [f"status {status} after {running}", *last]
    return found


def run_tool(tool, jobs, options):
    start, count = time.monotonic(), min(options.jobs, len(jobs))
    shards = [jobs[index::count] for index in range(count)]
    results = _sanitize(tool, [*shards, *(["control"] if tool == "memcheck" else [])], options)
    lines = [line for _, output in results[:count] for line in output]
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
        everything = (line for _, output in results for line in output)
        (options.logs / f"{tool}.log").write_text("\n".join(everything))
    found = [line for result in results[:count] for line in findings(*result)]
    for _, output in results[count:]:
        if not any("Invalid __global__ read" in line for line in output):
            found += ["a planted read past a tensor's end went unseen", *output[-3:]]
    done = [line for line in lines if line.startswith("done ")]
    if len(done) != len(jobs):
        found.append(f"{len(jobs) - len(done)} calls did not end well")
    print(
        f"{tool}: {'FAILED' if found else 'clean'}; {len(done)} of {len(jobs)} calls,"
        f" {len(set(done))} of {len({job.variant for job in jobs})} variants,"
        f" {time.monotonic() - start:.0f} s"
    )
    summaries = collections.Counter(line.strip("= ") for line in lines if "SUMMARY" in line)
    for summary, times in summaries.items():
        print(f"  {times} processes: {summary}")
    for line in [line for line in dict.fromkeys(found) if "SUMMARY" not in line][:20]:
        print(f"  {line[:200]}")
    return not found


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--jobs", type=int, default=min(14, os.cpu_count()), help="processes")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each tool")
    parser.add_argument("--match", default="", help="only variants that match this expression")
    parser.add_argument("--logs", type=Path, help="a folder for each tool's whole output")
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    parser.add_argument("--extra", nargs=argparse.REMAINDER, default=[], help="its further options")
    parser.add_argument("--shard", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore", ng.PerformanceWarning)
    if options.shard == "control":
        return read_past_the_end()
    if options.shard:
        return work([Job(*fields) for fields in options.shard], "cuda")

    jobs = plan("cuda")
    missing = unreached(jobs, "cuda")
    jobs = [job for job in jobs if re.search(options.match, job.variant)]
    if not jobs:
        parser.error(f"no variant matches {options.match!r}")
    features = collections.Counter(job.feature for job in jobs)
    print(f"{len(jobs)} calls: {features['split']} split K, {features['multicast']} multicast")
    if missing:
        print("FAILED: no call reaches", *missing)
    passed = [run_tool(tool, jobs, options) for tool in options.tools]
    return int(bool(missing) or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
