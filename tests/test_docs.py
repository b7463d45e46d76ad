"""The commands and examples in the docs work as shown, with a tiny model in place of the real one."""

import re
import shlex
from pathlib import Path

import pytest

from datastore import BuildOptions
from datastore.command import parse
from index import BuildIndexOptions
from index.cli import COMMANDS
from tests.models import sentences
from tests.processes import ENTRY_POINTS, Process
from tests.reference import write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "distilbert/distilgpt2"


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for kind, code in found if re.fullmatch(language, kind)]


def commands(page, language):
    """Each use of one of our commands, without any launcher before it."""
    for block in blocks(page, language):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True) if any(name in line for name in ENTRY_POINTS) else []
            for place, word in enumerate(words):
                if word in ENTRY_POINTS:
                    yield words[place:]


@pytest.fixture
def folder(tmp_path):
    for seed, (name, count) in enumerate({"train": 500, "test": 20, "valid": 150, "more": 20}.items()):
        write_jsonl(tmp_path / f"{name}.jsonl", sentences(count, seed))
    return tmp_path


def test_every_command_shown_has_real_options():
    shown = [words for page in PAGES for words in commands(page, "sh|bash|console|")]

    for name, *words in shown:
        kind = {"build-datastore": BuildOptions, "build-index": BuildIndexOptions}.get(name)
        assert parse(name, kind or COMMANDS[words.pop(0)][0], words)
    assert len(shown) > 30


def test_the_commands_run(folder, tiny_model):
    pages = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in ("building", "tuning", "generating"))]
    shown = [words for page in pages for words in commands(page, "sh|console")]
    local = [
        words for words in shown if "store" in words and not {"serve", "openai-community/gpt2"} & set(words)
    ]

    for words in local:
        done = Process(*(word.replace(MODEL, tiny_model()) for word in words), cwd=folder).wait()
        assert done.status == 0, (words, done.stderr)
    assert len(local) > 8


def test_the_python_examples_run(folder, tiny_model):
    code = "\n".join(blocks(ROOT / "docs/python.md", "python"))
    (folder / "examples.py").write_text(code.replace(MODEL, tiny_model()))

    done = Process("examples.py", cwd=folder).wait()

    assert done.status == 0, done.stderr
    assert (folder / "saved-store/manifest.json").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ]
