"""The README's and the manual's snippets work.

A page's `python` blocks run in order, in one namespace, on the CPU. A block that opens with
`python gpu` runs only where there is a GPU. One that opens with `python no-run`, because it needs
an engine or a download, is only compiled. In `sh` blocks every `narrowgemm` command must parse, the
quick ones must succeed, and every target of `make` must exist.
"""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
from markdown_it import MarkdownIt

from narrowgemm import cli

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("CONTRIBUTING.md"), *ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
QUICK_COMMANDS = {"explain", "info"}


def blocks(page, *openings):
    """Each such block's code, after blank lines that give it the page's line numbers."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in MarkdownIt().parse(page.read_text("utf-8"))
        if token.type == "fence" and token.info in openings
    ]


def pages_with(*openings):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, *openings)]


def commands(program):
    """The arguments of every line in a shell block that runs `program`."""
    found = set()
    for page in PAGES:
        for block in blocks(page, "sh", "bash"):
            pattern = rf"(?m)^(?:\w+=\S+ +)*(?:python3? -m |\.venv/bin/)?{program} (.*)"
            for line in re.findall(pattern, block.replace("\\\n", " ")):
                found.add(tuple(shlex.split(line, comments=True)))
    return sorted(found)


def run_blocks(page, *openings):
    namespace = {"__name__": "__main__"}
    for code in blocks(page, *openings):
        exec(compile(code, page, "exec"), namespace)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_runs(page):
    run_blocks(page, "python")


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages_with("python gpu"))
def test_python_runs_on_a_gpu(page):
    run_blocks(page, "python", "python gpu")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_python_escapes(page):
    openings = set(re.findall(r"(?m)^ *```(py.*)", page.read_text("utf-8")))
    assert openings <= {"python", "python gpu", "python no-run"}
    for code in blocks(page, *openings):
        compile(code, page, "exec")


@pytest.mark.parametrize("arguments", commands("narrowgemm"), ids=" ".join)
def test_commands_work(arguments):
    name, *rest = arguments
    if name in QUICK_COMMANDS or "--help" in arguments:
        assert cli.main(list(arguments)) == 0
    else:
        typer.main.get_command(cli._app).commands[name].make_context(name, rest)


def test_make_has_every_target():
    phony = re.search(r"(?m)^\.PHONY:(.*)", (ROOT / "Makefile").read_text("utf-8"))[1].split()
    named = {word for line in commands("make") for word in line if re.fullmatch(r"\w[\w-]*", word)}
    assert named
    assert named <= set(phony)
