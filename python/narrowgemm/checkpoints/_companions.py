"""Chooses and copies the files that travel with a model's weights.

A model's folder is often a trainer's too, so a file is copied only if something speaks for it: a
name that readers look for, or a mention in the model's settings or code. Patterns ignore case.
"""

import fnmatch
import functools
import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from narrowgemm.checkpoints import _private
from narrowgemm.checkpoints._files import CONFIG, Checkpoint, is_inside, write_json

ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATES = "additional_chat_templates"
_MODULES = "modules.json"

_TOKENIZER = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "prophetnet.tokenizer"),
    *("tokenizer.model", "tokenizer.model.v[0-9]", "tiktoken.model", "spiece.model", "spm.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "spm_char.model"),
    *("source.spm", "target.spm", "vocab-src.json", "vocab-tgt.json", "target_vocab.json"),
    *("entity_vocab.json", "word_shape.json", "word_pronunciation.json", "normalizer.json"),
    *("emoji.json", "byte_maps.json"),
)
READ_BY_NAME = (
    *_TOKENIZER,
    *("generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json", "spk_dict.pt"),
    *(_MODULES, "config_sentence_transformers.json", "sentence_bert_config.json"),
)
"""Whoever put them there, these files are part of the model in their folder."""

_VOCABULARIES = (
    *("tokenizer*.json", "tokenizer.*", "*.tokenizer", "tekken*.json", "vocab*", "*_vocab.*"),
    *("merges.*", "*.model", "*.spm", "*.tiktoken", "*.bpe", "*.vocab"),
)
_SETTINGS = (
    *("*generation_config.json", "*processor_config.json", "*tokenizer_config.json"),
    *("*extractor_config.json", "sentence_*_config.json", "chat_template*", "*.jinja"),
)
_CARDS = ("readme*", "model*card*")
_TERMS = (
    *("*licen[csCS]e*", "*notice*", "copying*", "copyright*", "*use?policy*", "*usage?policy*"),
    *("*acceptable?use*", "terms*", "eula*", "patents*", "authors*", "attribution*", "citation*"),
)
_CODE = (
    *("configuration_*.py", "modeling_*.py", "modular_*.py", "tokenization_*.py"),
    *("*processing_*.py", "feature_extraction_*.py", "*_parser.py"),
)
_FOLDERS = (
    *(TEMPLATES, "tokenizer", "*_tokenizer", "tokenizer_[0-9]", "*_processor", "custom_generate"),
    "*licen[csCS]es",
)

_PRIVATE = (
    *(".*", "__pycache__", "*~", "*.bak", "*.log", "logs", "runs", "wandb", "checkpoint-*"),
    *(
        "*secret*",
        "*credential*",
        "*[-_]key",
        "*[-_]key.*",
        "token",
        "token.*",
        "*_token.txt",
        "*.env",
    ),
    *("*.pem", "*.key", "train*", "finetun*", "run_*", "optimizer*", "scheduler.pt", "rng_state*"),
)
# These are weights that were not quantised, or describe such weights.
_OTHER_WEIGHTS = (
    *(CONFIG, "*.safetensors", "*.bin", "*.index.json", "*.pt", "*.pth", "*.ckpt", "*.gguf"),
    *("*.onnx", "*.h5", "*.msgpack", "params.json", "adapter_*", "*quant*config.json", "recipe.*"),
)

_MENTION = re.compile(r"""["'/]([\w-][\w.-]*\.[a-z]\w*)(?=["'])""")
_IMPORT = re.compile(r"(?m)^[ \t]*from \.(?: import[ (]+)?(\w+)")
_LARGEST_CARD = 1 << 24


@functools.cache
def any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Return an expression that matches what one of these shell patterns does."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a name, in lower case, fits one of these patterns."""
    return bool(any_of(patterns).match(name.lower()))


@functools.cache
def _in_any_case(pattern: str) -> str:
    """The Hub's patterns heed case."""
    parts = re.findall(r"\[.*?\]|.", pattern)
    return "".join(f"[{x}{x.upper()}]" if x.isalpha() else x for x in parts)


def _top_files(checkpoint: Checkpoint, patterns: tuple[str, ...]) -> set[str]:
    checkpoint.fetch(map(_in_any_case, patterns))
    return {
        path.name
        for path in checkpoint.folder.iterdir()
        if matches(path.name, patterns)
        and not matches(path.name, _PRIVATE)
        and (path.name in READ_BY_NAME or not matches(path.name, _OTHER_WEIGHTS))
        # A link that leads nowhere is reported when it is read.
        and (path.is_file() or not path.exists())
    }


def _folder_files(checkpoint: Checkpoint, patterns: tuple[str, ...], names: set[str]) -> set[str]:
    """Such a folder is a part of the model, which may have weights of its own."""
    checkpoint.fetch(f"{x}/*" for x in (*map(_in_any_case, patterns), *map(glob.escape, names)))
    top = checkpoint.folder
    found = set()
    for name in names | {path.name for path in top.iterdir() if matches(path.name, patterns)}:
        for parent, _, files in os.walk(top / name):
            for path in (Path(parent, file).relative_to(top) for file in files):
                parts = path.parent.parts if path.suffix == ".py" else path.parts
                if (top / path).is_file() and not any(matches(x, _PRIVATE) for x in parts):
                    found.add(path.as_posix())
    return found


def module_folders(folder: Path) -> set[str]:
    """Return the folders of sentence-transformers' modules that follow the model."""
    path = folder / _MODULES
    if not path.is_file():
        return set()
    try:
        modules = json.loads(path.read_bytes())
        places = (x["path"] for x in modules if not x.get("type", "").endswith(".Transformer"))
        return {PurePosixPath(place).as_posix() for place in places if is_inside(place)}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError(f"{path} should hold a list of modules, each with a path") from None


def named_code(settings: dict[str, object]) -> set[str]:
    """Return the files of the classes that `auto_map` names."""
    references = json.dumps([settings.get("auto_map"), settings.get("custom_pipelines")])
    return {f"{x.replace('.', '/')}.py" for x in re.findall(r'"(\w[\w.]*)\.\w+"', references)}


def _is_settings(name: str) -> bool:
    return matches(PurePosixPath(name).name, ("*config*.json", "special_tokens_map.json"))


def _read_settings(path: Path) -> dict[str, Any]:
    """Read as leniently as transformers does."""
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    return settings if isinstance(settings, dict) else {}


def _code_files(checkpoint: Checkpoint, entries: set[str]) -> set[str]:
    """Return the model's own code, with what that imports and the files that it names."""
    if not entries:
        return set()
    folder, found = checkpoint.folder, _top_files(checkpoint, ("*.py", "requirements.txt"))
    waiting, modules = [name.removesuffix(".py").partition("/")[0] for name in entries], set()
    mentions: set[str] = set()
    while waiting:
        if (module := waiting.pop()) not in modules:
            modules.add(module)
            if (path := folder / f"{module}.py").is_file():
                found.add(path.name)
                text = path.read_text(encoding="utf-8", errors="replace")
                waiting += _IMPORT.findall(text)
                mentions.update(_MENTION.findall(text.lower()))
    return found | _top_files(checkpoint, tuple(mentions)) | _folder_files(checkpoint, (), modules)


def find_companions(checkpoint: Checkpoint) -> list[str]:
    """Return the companions' names within the checkpoint's folder, fetched if it is on the Hub."""
    folder = checkpoint.folder
    found = _top_files(
        checkpoint, (*READ_BY_NAME, *_VOCABULARIES, *_SETTINGS, *_CARDS, *_TERMS, *_CODE)
    )
    settings = [_read_settings(folder / name) for name in sorted(found) if _is_settings(name)]
    code = {name for name in found if name.endswith(".py")}
    found |= _code_files(checkpoint, code.union(*map(named_code, (checkpoint.config, *settings))))
    found |= _top_files(checkpoint, tuple(_MENTION.findall(json.dumps(settings).lower())))
    found |= _folder_files(checkpoint, _FOLDERS, module_folders(folder))
    shards = set(checkpoint.files.values())
    names = sorted(name for name in found if folder / name not in shards)
    for name in names:
        if not (folder / name).exists():
            raise ValueError(f"{folder / name} is a link to a file that is missing")
    return names


def has_adapter(checkpoint: Checkpoint) -> bool:
    """Whether transformers would load the weights with an adapter on top."""
    if not (checkpoint.folder / ADAPTER).exists():
        return False
    checkpoint.fetch(ADAPTER_WEIGHTS)
    return any((checkpoint.folder / name).exists() for name in ADAPTER_WEIGHTS)


def copy_companions(checkpoint: Checkpoint, target: Path) -> None:
    """Copy all that the model needs to be used and passed on, but for its weights and `CONFIG`."""
    for name in find_companions(checkpoint):
        copy_companion(checkpoint, name, target)


def copy_tokenizer(checkpoint: Checkpoint, target: Path) -> None:
    """Copy only what the tokenizer is read from."""
    names = _top_files(checkpoint, (*_TOKENIZER, *_VOCABULARIES))
    for name in names | _folder_files(checkpoint, (), {TEMPLATES}):
        copy_companion(checkpoint, name, target)


def copy_companion(checkpoint: Checkpoint, name: str, target: Path) -> None:
    """Copy a file into the folder `target`, without private paths, in a form that is read right."""
    source, copy = checkpoint.folder / name, target / name
    copy.parent.mkdir(parents=True, exist_ok=True)
    if _is_settings(name):
        settings = _read_settings(source)
        if (public := _private.without_paths(settings)) != settings:
            write_json(copy, public)
            return
    if matches(source.name, _CARDS) and source.stat().st_size < _LARGEST_CARD:
        card = source.read_bytes().decode(errors="surrogateescape")
        card = _private.card_without_paths(card, _own_paths(checkpoint))
        copy.write_bytes(card.encode(errors="surrogateescape"))
    elif encoding := _foreign_encoding(source):
        with (
            source.open(encoding=encoding, errors="surrogateescape", newline="") as text,
            copy.open("w", encoding="utf-8", errors="surrogateescape", newline="") as plain,
        ):
            shutil.copyfileobj(text, plain)
    else:
        shutil.copyfile(source, copy)


def _own_paths(checkpoint: Checkpoint) -> Iterator[str]:
    yield from (str(checkpoint.folder.absolute()), str(checkpoint.folder.resolve()))
    yield from _private.origins(checkpoint.config)


def _foreign_encoding(path: Path) -> str | None:
    """transformers reads text only as UTF-8, and takes a byte-order mark for part of it."""
    if path.suffix not in (".json", ".jinja", ".txt", ".codes", ".tiktoken"):
        return None
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # Without a mark, only JSON shows its encoding.
    is_sure = path.suffix == ".json" or not encoding.endswith(("-le", "-be"))
    return encoding if encoding != "utf-8" and is_sure and not matches(path.name, _TERMS) else None
