"""Prints how far resident memory rises while quantising a wide model on load, and loading ours."""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import transformers

import narrowgemm as ng


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(load, folder):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    load(folder)
    return resident("VmHWM") - before


def quantising(folder):
    settings = ng.NarrowGemmConfig("fp8-block")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)


small, wide, ours = sys.argv[1:]
quantising(small)  # The first call imports much.
ng.from_pretrained(small)
print(json.dumps([peak_of(quantising, wide), peak_of(ng.from_pretrained, ours)]))
