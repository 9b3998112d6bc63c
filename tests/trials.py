"""Puts random calls into poisoned memory, spoils some, runs them and judges every byte."""

import contextlib
import functools
import re
from collections import defaultdict

import torch

import narrowgemm as ng
from narrowgemm import (
    _experts,
    _fused,
    _gemm,
    _linear,
    _lora,
    _matmul,
    _mlp,
    _moe,
    _nvfp4,
    _quantize,
    _route,
)
from operands import GUARD_BYTES, POISON, bits, round_up

# What the public functions call. Unlike most of those, they write into given tensors.
EAGER = {
    "fp8_block_gemm": _gemm.run_fp8_block_gemm,
    "fp8_scaled_gemm": _gemm._run_fp8_scaled_gemm,
    "gemm": _gemm._run_gemm,
    "fp8_grouped_gemm": _experts.run_fp8_grouped_gemm,
    "fp8_experts": _experts._run_fp8_experts,
    "nvfp4_gemm": _nvfp4.run_nvfp4_gemm,
    "matmul": _matmul.run_matmul,
    **_linear._RUNS,
    "mlp": _mlp._run_mlp,
    "rms_norm": _fused._run_rms_norm,
    "activate": _fused._run_activate,
    "moe": _moe.run_moe,
    "route": _route.run_route,
    "quantize_nvfp4": _nvfp4._run_quantize,
    "dequantize_nvfp4": _nvfp4._run_dequantize,
    "convert_nvfp4_scales": _nvfp4._run_convert,
    "quantize_fp8": _quantize._run_quantize,
    "quantize_fp8_with_scale": _quantize._run_quantize_with_scale,
    "dequantize_fp8": _quantize._run_dequantize,
    "lora_shrink": _lora.run_shrink,
    "lora_expand": _lora.run_expand,
    "lora_lookup": _lora.run_lookup,
    "lora_linear": _linear._run_adapted,
    "lora_mlp": _mlp._run_adapted,
    "lora_moe": _moe._run_adapted,
}

# The planner offers these only when they are forced, on some GPUs or on all.
WITHHELD = {"portable_sm89", "sm120_nvfp4_model"} & {k.name for k in ng.kernels() if k.built}

LAYERS = ("fp8_experts", "moe", "mlp", "lora_moe", "lora_mlp")

# The operands whose layout can rule the tuned kernels out.
STREAMED = {"x", "w", "codes", "weights", "w_gate_up", "w_down"}


@functools.cache
def parameters_of(operator):
    schema = getattr(torch.ops.narrowgemm, operator).default._schema
    return [argument.name for argument in schema.arguments[:-3]]


def launch(operator, arguments, label=None, dispatched=False):
    values = [arguments[name] for name in parameters_of(operator)]
    if dispatched:
        getattr(torch.ops.narrowgemm, operator)(*values, label, False)
    else:
        EAGER[operator](*values, label)


def offered(operator, arguments, model=None):
    """The labels of each kernel that can run a call, best first."""
    plan = ng.explain(launch, operator, arguments, device=model)
    candidates = list(plan.candidates)
    for kernel in sorted(WITHHELD & plan.refused.keys()):
        try:
            candidates += ng.explain(launch, operator, arguments, kernel, device=model).candidates
        except RuntimeError as error:
            if "cannot run this call" not in str(error):
                raise
    labels = defaultdict(list)
    for candidate in candidates:
        labels[candidate.kernel].append(candidate.label)
    return labels


def moved(call, device):
    """A call's arguments with each tensor dense, in an allocation of exactly its size."""
    copies = {id(each): each.contiguous().to(device, copy=True) for each in call.tensors.values()}
    return {name: copies.get(id(each), each) for name, each in call.arguments.items()}


def _layout(call, name):
    """A tensor's offset from an aligned address, and its strides."""
    tensor, draw = call.arguments[name], call.draw
    odd = draw.random() < (0.6 * draw.rarely("odd_operands") if name in STREAMED else 0.4)
    line = 16 // tensor.itemsize
    offset = draw.choice((0, 1, 2, 3, 4, 8)) if odd else line * draw.choice((0, 0, 1, 4))
    if name in call.contiguous:
        return offset, torch.empty(tensor.shape, device="meta").stride()
    order, stride = list(reversed(range(tensor.ndim))), 1
    if odd and name not in call.dense_rows:
        stride = draw.choice((1, 1, 1, 2, 3))
        if draw.random() < 0.5:
            draw.shuffle(order)
    strides, packed = [0] * tensor.ndim, name not in STREAMED and draw.random() < 0.5
    for dim in order:
        if tensor.stride(dim) == 0 and tensor.numel() and name not in call.expected:
            continue
        strides[dim] = stride
        stride *= max(tensor.shape[dim], 1)
        if odd:
            stride += draw.choice((0, 0, 1, 2, 4))
        elif not packed:
            stride = round_up(stride, line) + line * draw.choice((0, 0, 1, 8))
    return offset, tuple(strides)


def _spoil(call, arguments):
    """Make one argument wrong. Returns the names of which the error should hold one."""
    draw, output = call.draw, call.draw.choice(sorted(call.expected))
    name = draw.choice(sorted(call.tensors))
    tensor, out = arguments[name], arguments[output]
    first = arguments[parameters_of(call.operator)[0]]
    long_dims = [dim for dim, extent in enumerate(tensor.shape) if extent > 2]
    numbers = [key for key, value in arguments.items() if type(value) is int]
    way = draw.choice(("dtype", "rank", "shape", "shape", "overlap", "alias", "number", "device"))
    if way == "shape" and long_dims and tensor.numel() and name not in call.loose:
        shape = list(tensor.shape)
        shape[draw.choice(long_dims)] += 1
        arguments[name] = tensor.new_empty(shape)
        return list(call.tensors)  # The tensor that disagrees with it may get the blame.
    if way == "overlap" and out.numel() > 1:
        arguments[output] = out.as_strided(out.shape, [0] * out.ndim)
        return [output]
    may_be_first = (
        call.operator in LAYERS or output == "residual_out"
    ) and out.dtype == first.dtype
    if way == "alias" and out.numel() and first.numel() and not may_be_first:
        start = first.storage_offset() * first.itemsize // out.itemsize
        arguments[output] = out.as_strided(out.shape, out.stride(), start)
        return [output]
    if way == "number" and numbers:
        name = draw.choice(numbers)
        # Some calls have no use for these, and then any 32-bit number passes.
        unused = name in {"block_size", "x_scale_layout", *call.unused}
        arguments[name] = 2**31 if unused else draw.choice((-1, 2**31, 2**32))
    elif way == "device" and tensor is not first:
        arguments[name] = torch.empty_like(tensor, device="cpu" if tensor.is_cuda else "meta")
    elif way == "rank":
        arguments[name] = tensor.view(*[1] * (5 - tensor.ndim), *tensor.shape)
    else:
        dtype = draw.choice((torch.float64, torch.int16, torch.int8, torch.float8_e5m2))
        arguments[name] = tensor.new_empty(tensor.shape, dtype=dtype)
    return [name]


class Trial:
    """One call, whose tensors lie between guard bytes in a batch's memory from `start` to `end`."""

    def __init__(self, seed, call, start):
        self.seed, self.call, self.start, self.end = seed, call, start, start + GUARD_BYTES
        self.places, self.label, self.error, self.blamed, self.settings = {}, None, None, [], {}
        self.dispatched = call.draw.rarely("dispatched")
        for name, tensor in call.tensors.items():
            offset, strides = _layout(call, name)
            self.places[name] = (tensor.shape, strides, self.end // tensor.itemsize + offset)
            reach = sum(max(n - 1, 0) * step for n, step in zip(tensor.shape, strides, strict=True))
            self.end += round_up((offset + reach + 1) * tensor.itemsize, GUARD_BYTES) + GUARD_BYTES
        if call.draw.named.get("in_place"):
            self.places["addend"] = self.places["out"]

    def view(self, memory, name):
        return memory.view(self.call.arguments[name].dtype).as_strided(*self.places[name])

    def write(self, memory, name, tensor):
        place = self.view(memory, name)
        once = tuple(slice(None) if stride else slice(1) for stride in place.stride())
        place[once].copy_(tensor[once])

    def prepare(self, memory, vary_settings):
        call, draw = self.call, self.call.draw
        self.arguments = call.arguments | {name: self.view(memory, name) for name in self.places}
        if vary_settings:
            self.settings = {
                "num_sms": draw.choice((0, 0, 0, 1, 2, 3, 8, 17)),
                "dependent_launch": draw.random() < 0.5,
                "constant_weights": draw.random() < 0.3,
                "batch_invariant": draw.random() < 0.2,
                "allow_fast_accumulation": draw.random() < 0.9,
            }
        if draw.rarely("invalid"):
            self.blamed = _spoil(call, self.arguments)
        elif not draw.rarely("planned"):
            with self._noting_errors():
                labels = offered(call.operator, self.arguments)
                if labels:
                    self.label = draw.choice(labels[draw.choice(sorted(labels))])
                # The configurations are those of the layer's first product alone.
                if labels and call.operator in LAYERS:
                    self.label = self.label.partition(":")[0]

    def launch(self):
        with self._noting_errors():
            launch(self.call.operator, self.arguments, self.label, self.dispatched)

    @contextlib.contextmanager
    def _noting_errors(self):
        with ng.configure(**self.settings) if self.settings else contextlib.nullcontext():
            try:
                yield
            except RuntimeError as error:
                self.error = str(error)

    def fault(self, before, after):
        """It puts the outputs in `after` back as they were."""
        if self.error is None:
            if self.blamed:
                return "an invalid call was accepted"
            if fault := self.call.fault({n: self.view(after, n) for n in self.call.expected}):
                return fault
            for name in self.call.expected:
                bits(self.view(after, name)).copy_(bits(self.view(before, name)))
        elif not self._is_explained():
            return f"raised: {self.error}"
        old, new = (memory[self.start : self.end].view(torch.int64) for memory in (before, after))
        if torch.equal(old, new):
            return None
        changed = (old.view(torch.uint8) != new.view(torch.uint8)).nonzero().flatten() + self.start
        return f"{len(changed)} bytes changed that should not, from {changed[0]} to {changed[-1]}"

    def _is_explained(self):
        if not self.blamed:
            # A kernel that is offered for a layer's first product may not suit its second.
            return self.call.operator in LAYERS and "cannot run this call" in self.error
        # The library names an operand's members after a dot, where an operator has "_".
        names = "|".join(
            name.removeprefix("device_").replace("_", r"(_|\.|\.batch\.)") for name in self.blamed
        )
        return re.search(rf"(\b|device_)({names})\b.*(should|no operation takes)", self.error)

    def __str__(self):
        def shown(name, value):
            if not torch.is_tensor(value):
                return f"{name} = {value}"
            start = value.storage_offset() * value.itemsize
            return f"{name}: {value.dtype} {list(value.shape)} by {value.stride()} at byte {start}"

        lines = [f"seed {self.seed}: {self.call.operator} on {self.label or 'the planned kernel'}"]
        lines += [shown(name, each) for name, each in self.arguments.items() if each is not None]
        return "\n    ".join([*lines, str(self.settings), str(self.call.draw.named)])


class Batch:
    """Calls by their seeds, in one allocation, so that all of them cost two copies and one wait."""

    def __init__(self, calls, device, vary_settings=True):
        self.trials, end = [], 0
        for seed, call in calls.items():
            self.trials.append(Trial(seed, call, end))
            end = self.trials[-1].end
        self.before = torch.full((end,), POISON, dtype=torch.uint8)
        for trial in self.trials:
            for name, tensor in trial.call.tensors.items():
                trial.write(self.before, name, tensor)
        self.memory = self.before.to(device, copy=True)
        for trial in self.trials:
            trial.prepare(self.memory, vary_settings)

    def launch(self):
        for trial in self.trials:
            trial.launch()

    def faults(self):
        try:
            after = self.memory.to("cpu", copy=True)
        except RuntimeError as error:
            calls = "\n".join(str(trial).partition("\n")[0] for trial in self.trials)
            return [f"the GPU faulted in one of these: {error}\n{calls}"]
        faults = ((trial, trial.fault(self.before, after)) for trial in self.trials)
        return [f"{fault}\n  {trial}" for trial, fault in faults if fault]
