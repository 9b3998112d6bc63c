"""Seeded calls of every operator, each with its right answer."""

import lora_recipes
import recipes

# Each operator's recipe, and its share of a random run, which follows its number of kernels.
RECIPES = {
    recipes.fp8_block_gemm: 5,
    recipes.fp8_scaled_gemm: 3,
    recipes.gemm: 2,
    recipes.fp8_grouped_gemm: 3,
    recipes.fp8_experts: 2,
    recipes.nvfp4_gemm: 3,
    recipes.matmul: 5,
    recipes.linear: 3,
    recipes.rms_norm: 2,
    recipes.activate: 2,
    recipes.norm_linear: 1,
    recipes.activation_linear: 1,
    recipes.mlp: 1,
    recipes.moe: 2,
    recipes.route: 1,
    recipes.quantize_nvfp4: 1,
    recipes.dequantize_nvfp4: 1,
    recipes.convert_nvfp4_scales: 1,
    recipes.quantize_fp8: 2,
    recipes.quantize_fp8_with_scale: 1,
    recipes.dequantize_fp8: 1,
    lora_recipes.lora_shrink: 2,
    lora_recipes.lora_expand: 2,
    lora_recipes.lora_lookup: 1,
    lora_recipes.lora_linear: 1,
    lora_recipes.lora_mlp: 1,
    lora_recipes.lora_moe: 1,
}
OPERATORS = {recipe.__name__: recipe for recipe in RECIPES}
_TURNS = [recipe.__name__ for recipe, share in RECIPES.items() for _ in range(share)]


def random_call(seed, operator=None, **fixed):
    """A valid call. Its `draw` goes on to make the choices of whoever runs it."""
    operator, draw = operator or _TURNS[seed % len(_TURNS)], recipes.Draw(seed, **fixed)
    call = OPERATORS[operator](draw)
    call.operator, call.draw = operator, draw
    return call
