"""In a batch of several adapters, each row gets its own sequence's, or the layer refuses."""

import copy

import pytest
import torch
import transformers

import narrowgemm as ng
from lora_files import edit, error, factors, in_peft, train, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IMAGE, VIDEO = 30, 31
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT = {**SIZES, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}
CLIP = {**SIZES, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
LLAVA = {
    "text_config": {"model_type": "llama", **TEXT},
    "vision_config": {"model_type": "clip_vision_model", **CLIP},
    "image_token_index": IMAGE,
    "vision_feature_layer": -1,
}


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build(family, auto=transformers.AutoModelForImageTextToText, **settings):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    return auto.from_config(config).eval()


def serve(model, tmp_path, targets="all-linear"):
    """Two adapters, in PEFT's models and in our slots."""
    folders = [train(model, tmp_path / str(slot), target_modules=targets) for slot in range(2)]
    theirs = {slot: in_peft(model, folder) for slot, folder in enumerate(folders)}
    theirs[None], adapters = copy.deepcopy(model), ng.Adapters(model, 2)
    for slot, folder in enumerate(folders):
        adapters.load(slot, folder)
    return adapters, theirs


def prompts(*placeholders):
    ids = torch.randint(3, 20, (len(placeholders), max(map(len, placeholders)) + 3))
    for row, tokens in zip(ids, placeholders, strict=True):
        row[1 : 1 + len(tokens)] = torch.tensor(tokens)
    return ids


def assert_each_is_its_own(model, adapters, theirs, slots, **inputs):
    """PEFT applies one adapter to all, and sequences do not affect each other."""
    with adapters.use(slots):
        actual = model(**inputs).logits
    for row, slot in enumerate(slots.tolist() if torch.is_tensor(slots) else slots):
        assert error(actual[row], theirs[slot](**inputs).logits[row]) < 0.02
        assert error(actual[row], theirs[1 if slot == 0 else 0](**inputs).logits[row]) > 0.05


@pytest.mark.parametrize(
    ("images", "slots"),
    [((2, 0), [0, 1]), ((2, 0, 1), [0, 1, None]), ((1, 3), torch.tensor([1, 0]))],
)
def test_an_image_gets_its_sequences_adapter(tmp_path, images, slots):
    model = build("llava", **LLAVA)
    adapters, theirs = serve(model, tmp_path)
    ids, pixels = prompts(*([IMAGE] * 4 * n for n in images)), torch.randn(sum(images), 3, 8, 8)
    assert_each_is_its_own(model, adapters, theirs, slots, input_ids=ids, pixel_values=pixels)


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_knows_an_images_owner(tmp_path, beams):
    model = build("llava", **LLAVA)
    model, adapters, theirs = copy.deepcopy((model, *serve(model, tmp_path)))
    inputs = {"input_ids": prompts([IMAGE] * 4, [IMAGE] * 4), "max_new_tokens": 2}
    inputs |= {"pixel_values": torch.randn(2, 3, 8, 8), "num_beams": beams}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    with adapters.use([1, 0]):
        actual = model.generate(**inputs).logits[0].view(2, beams, -1)
    for row, slot in enumerate([1, 0]):
        expected = theirs[slot].generate(**inputs).logits[0].view(2, beams, -1)
        assert error(actual[row], expected[row]) < 0.02


def test_tiles(tmp_path):
    model = build("llava_next", **LLAVA, image_grid_pinpoints=[[8, 16], [16, 16]])
    inputs = {"pixel_values": torch.randn(2, 5, 3, 8, 8)}
    inputs["image_sizes"] = torch.tensor([[8, 16], [16, 16]])
    ids = prompts(*([IMAGE] * len(x) for x in model.get_image_features(**inputs).pooler_output))
    assert_each_is_its_own(model, *serve(model, tmp_path), [0, 1], input_ids=ids, **inputs)


def test_flattened_patches_of_images_and_video_at_several_depths(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 32, "depth": 1}
    vision |= {"num_heads": 2, "patch_size": 2, "deepstack_visual_indexes": [0]}
    model = build(
        "qwen3_vl",
        text_config={**TEXT, "head_dim": 16, "rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    ids = prompts([IMAGE] * 6 + [3, VIDEO], [IMAGE] * 2 + [3] + [VIDEO] * 4)
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)}
    inputs["pixel_values"], inputs["pixel_values_videos"] = torch.randn(52, 24).split([32, 20])
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 6], [1, 2, 4]])
    inputs["video_grid_thw"] = torch.tensor([[1, 2, 2], [1, 4, 4]])
    targets = ["qkv", "linear_fc2", "v_proj"]
    assert_each_is_its_own(model, *serve(model, tmp_path, targets), [0, 1], **inputs)


def test_an_image_without_a_known_owner(tmp_path):
    model = build("llava", **LLAVA)
    text_only = train(model, tmp_path / "text", target_modules=r".*language_model.*v_proj")
    reference, (adapters, theirs) = in_peft(model, text_only), serve(model, tmp_path)
    embeddings = model.get_input_embeddings()(prompts([IMAGE] * 8, []))
    inputs = {"inputs_embeds": embeddings, "pixel_values": torch.randn(2, 3, 8, 8)}
    with adapters.use([0, 1]):
        with pytest.raises(ValueError, match=r"vision_tower\S+ is among the vision"):
            model(**inputs)
        with pytest.raises(ValueError, match=r"vision_tower\S+ is among the vision"):
            model.get_image_features(inputs["pixel_values"])
    assert_each_is_its_own(model, adapters, theirs, [1, 1], **inputs)
    adapters.load(0, text_only)
    assert_each_is_its_own(model, adapters, theirs | {0: reference}, [None, 0], **inputs)


def test_names_from_transformers_4(tmp_path):
    def old(key):
        key = key.replace("model.model.language_model", "model.language_model.model")
        key = key.replace("model.model.vision_tower", "model.vision_tower.vision_model")
        return key.replace("model.model.multi", "model.multi")

    model = build("llava", **LLAVA)
    folder = train(model, tmp_path, target_modules=["v_proj", "linear_1"])
    inputs = {"input_ids": prompts([IMAGE] * 4), "pixel_values": torch.randn(1, 3, 8, 8)}
    expected, adapters = in_peft(model, folder)(**inputs).logits, ng.Adapters(model, 1)
    adapters.load(0, edit(folder, old))
    with adapters.use([0]):
        assert error(model(**inputs).logits, expected) < 0.02


T5 = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 32}


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("gpt2", {**TEXT, "n_positions": 8}, ["wpe"]),
        ("opt", {**TEXT, "ffn_dim": 64, "word_embed_proj_dim": 32}, ["fc1", "fc2"]),
        ("falcon", TEXT, "all-linear"),
    ],
)
def test_shared_positions_flat_tokens_and_subclasses(tmp_path, family, settings, targets):
    model = build(family, transformers.AutoModelForCausalLM, **settings)
    ids = torch.randint(3, 20, (3, 3))
    assert_each_is_its_own(model, *serve(model, tmp_path, targets), [0, None, 1], input_ids=ids)


def test_cross_attention(tmp_path):
    model = build("t5", transformers.AutoModelForSeq2SeqLM, **T5)
    inputs = {"input_ids": prompts([], []), "decoder_input_ids": prompts([], [])[:, :2]}
    assert_each_is_its_own(model, *serve(model, tmp_path), [0, 1], **inputs)


@pytest.mark.parametrize(
    ("family", "settings", "target"),
    [
        ("t5", T5, "relative_attention_bias"),
        ("xlnet", {"d_model": 32, "n_head": 2, "n_layer": 1, "vocab_size": 32}, "layer_1"),
    ],
)
def test_a_size_that_equals_the_batchs_is_not_taken_for_it(tmp_path, family, settings, target):
    model = build(family, transformers.AutoModel, **settings)
    adapters, theirs = serve(model, tmp_path, [target])
    inputs = {"input_ids": torch.randint(3, 20, (2, 2))}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if family == "t5" else {}
    with pytest.raises(ValueError, match=f"{target} gets an input"), adapters.use([0, 1]):
        model(**inputs)
    expected = theirs[1](**inputs)[0]
    with adapters.use(torch.tensor([1, 1])):
        assert error(model(**inputs)[0], expected) < 0.1 * error(theirs[0](**inputs)[0], expected)


class Routed(torch.nn.Module):
    """Its one specialist gets every token, in another order."""

    def __init__(self):
        super().__init__()
        self.specialists = torch.nn.ModuleList([torch.nn.Linear(16, 16)])

    def forward(self, x):
        return self.specialists[0](x.flatten(0, 1).flip(0)).flip(0).view_as(x)


def test_gathered_tokens_need_one_slot(tmp_path):
    model, pair, x = Routed(), factors("specialists.0", 16, 16), torch.randn(2, 3, 16)
    a, b = pair.values()
    expected, adapters = model(x) + 2 * x @ a.T @ b.T, ng.Adapters(model, 1)
    adapters.load(0, write_adapter(tmp_path / "adapter", pair))
    with pytest.raises(ValueError, match=r"specialists\.0 gets an input"), adapters.use([0, None]):
        model(x)
    with adapters.use([0, 0]):
        assert error(model(x), expected) < 0.02
