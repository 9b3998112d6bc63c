"""A vLLM plugin that stands in for the CPU extension, which the wheel on PyPI lacks."""

import torch


def write_cache(key, value, key_cache, value_cache, slots, isa, **_):
    """Each cache is [pages, heads, tokens of a page, head size]. Padding has a negative slot."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    page, place = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[page, :, place] = key[tokens]
    value_cache[page, :, place] = value[tokens]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **rest
):
    """Causal attention over the whole of each sequence, whose last tokens are the queries."""
    plain = {
        "causal": True,
        "sliding_window": -1,
        "softcap": 0,
        "alibi_slopes": None,
        "s_aux": None,
    }
    assert plain.items() <= rest.items(), "only plain causal attention is supplied"
    starts = query_start_loc.tolist()
    for start, end, length, pages in zip(
        starts, starts[1:], seq_lens.tolist(), block_table, strict=False
    ):
        at = torch.arange(length)
        page, place = pages[at // key_cache.shape[2]], at % key_cache.shape[2]
        q, k, v = (
            each.transpose(0, 1).float()
            for each in (query[start:end], key_cache[page, :, place], value_cache[page, :, place])
        )
        visible = at <= at[length - (end - start) :, None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    if hasattr(torch.ops._C, "init_cpu_memory_env"):  # This is a CPU build.
        return
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch
