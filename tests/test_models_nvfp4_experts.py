"""NVFP4 experts are one grouped call, whatever their global scales."""

import gc

import pytest

import narrowgemm as ng
import tiny_models as tiny
from test_models_read import assert_loads, convert

EXPERTS = "model.layers.0.mlp.experts"


def share_amax(tensors):
    """The writer takes a global scale from each weight's largest magnitude."""
    for name, tensor in tensors.items():
        if name.startswith(EXPERTS) and "down_proj" not in name:
            tensor[0, 0] = 1 + int(name.split(".")[-3]) / 4


def test_quantising_keeps_one_copy_of_the_weights():
    model = tiny.build("moe", 1)
    elements = sum(stack.numel() for stack in model.get_submodule(EXPERTS).parameters())
    layers = sum(type(each) is ng.nn.Nvfp4Linear for each in gc.get_objects())
    experts = ng.quantize_(model, "nvfp4", readers=["narrowgemm"]).get_submodule(EXPERTS)
    assert sum(each.untyped_storage().nbytes() for each in experts.buffers()) < 0.6 * elements
    layers += sum(type(each) is ng.nn.Nvfp4Linear for each in model.modules())
    assert sum(type(each) is ng.nn.Nvfp4Linear for each in gc.get_objects()) <= layers


def test_a_shared_global_scale_loads_as_a_grouped_call(tmp_path, device):
    tensors, config, values = convert(tmp_path, "moe", "modelopt-w4a16", share_amax)
    model = assert_loads(tiny.write(tmp_path / "in", tensors, config), "moe", values, device)
    experts = model.get_submodule(EXPERTS)
    assert len(experts.gate_up.global_scale.unique()) == experts.num_experts


@pytest.mark.parametrize("cause", ["own global scales", "NVFP4 activations"])
def test_other_experts_keep_their_values(tmp_path, cause):
    def prepare(tensors):
        share_amax(tensors)
        if cause == "own global scales":
            tensors[f"{EXPERTS}.2.up_proj.weight"][0, 0] = 3

    writer = "modelopt-w4a4" if cause == "NVFP4 activations" else "modelopt-w4a16"
    tensors, config, values = convert(tmp_path, "moe", writer, prepare)
    folder = tiny.write(tmp_path / "in", tensors, config)
    model = assert_loads(folder, "moe", values, tolerance=0.3 if "w4a4" in writer else 0.08)
    assert (model.get_submodule(EXPERTS).up_scale is None) == ("w4a4" in writer)
