"""Runs the examples of the README, of every page under docs/, of every docstring, and of the first release's manual.

The `python` blocks of a page run in order and share a namespace. In a block with `>>>`, the output is checked.
A block that names PyCUDA or a "cuda" runtime runs only on CUDA, where those that name OpenCL are left out.
"""

import ast
import contextlib
import doctest
import importlib
import linecache
import re
import sys
import textwrap
import types
from typing import NamedTuple

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The examples of release 0.1.0, under a heading for each of its pages.
RELEASED = ROOT / "tests/fixtures/examples_1.md"
# Those that no longer run as they did: some of their code, how they fail, and the changelog's words for that break.
BREAKS = [
    ("ruda.core._metadata", ImportError, "The private modules that the manual's"),
    ("max_pool2d(np.ones((3, 8, 8)", AssertionError, "take an image without a batch axis"),
]
FENCE = re.compile(r"^( *)```(?:python|py|pycon)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# `Kernel.source(target=...)` only prints, so it needs neither.
NEEDS_CUDA = re.compile(r'pycuda|__cuda_array_interface__|(?<!target=)"cuda[:"]')
NEEDS_OPENCL = re.compile(r'pyopencl|(?<!target=)"opencl[:"]')
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Block(NamedTuple):
    """`line` is the number of lines above it."""

    code: str
    line: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(textwrap.dedent(m[2]), text.count("\n", 0, m.start(2))) for m in FENCE.finditer(text)]


def sections(page):
    """The blocks under each heading."""
    lines, found = page.read_text(encoding="utf-8").splitlines(), {}
    for block in blocks(page):
        heading = next(line for line in reversed(lines[: block.line]) if line.startswith("## "))
        found.setdefault(heading.removeprefix("## "), []).append(block)
    return found


def docstrings(path):
    if b">>>" not in path.read_bytes():  # Every environment collects this file, and parsing is slow.
        return []
    holders = (ast.Module, ast.ClassDef, ast.FunctionDef)
    nodes = [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, holders)]
    found = [(ast.get_docstring(node) or "", node) for node in nodes]
    return [Block(text, node.body[0].lineno - 1) for text, node in found if ">>>" in text]


def check_transcript(path, block, namespace):
    test = doctest.DocTestParser().get_doctest(block.code, {}, f"{path.name}:{block.line}", str(path), block.line)
    test.globs, report = namespace, []
    result = doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    assert result.attempted
    assert not result.failed, "".join(report)


def run_block(page, block, namespace, monkeypatch):
    if re.search(r"^>>>", block.code, re.MULTILINE):
        return check_transcript(page, block, namespace)
    # A kernel is compiled from its source, which `inspect` finds here, at the page's own line numbers.
    name, code = f"<{page.name}:{block.line}>", "\n" * block.line + block.code
    monkeypatch.setitem(linecache.cache, name, (len(code), None, code.splitlines(keepends=True), name))
    exec(compile(code, name, "exec"), namespace)


def run_page(page, left_out, monkeypatch, section=None):
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in sections(page)[section] if section else blocks(page):
        errors = tuple(error for code, error, _ in BREAKS if page == RELEASED and code in block.code)
        if not left_out(block.code):
            with pytest.raises(errors) if errors else contextlib.nullcontext():
                run_block(page, block, vars(module), monkeypatch)


def is_for_opencl(code):
    return NEEDS_OPENCL.search(code) and not NEEDS_CUDA.search(code)


def relative(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.host
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=relative)
def test_a_pages_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_page(page, NEEDS_CUDA.search, monkeypatch)


@pytest.mark.cuda
@pytest.mark.parametrize("page", [p for p in PAGES if any(NEEDS_CUDA.search(b.code) for b in blocks(p))], ids=relative)
def test_a_pages_cuda_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_page(page, is_for_opencl, monkeypatch)


@pytest.mark.host
@pytest.mark.parametrize("section", sections(RELEASED))
def test_the_first_releases_examples_run_but_for_the_listed_breaks(section, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_page(RELEASED, NEEDS_CUDA.search, monkeypatch, section)


@pytest.mark.host
def test_the_changelog_lists_each_break_of_an_example():
    for code, _, words in BREAKS:
        assert sum(code in block.code for block in blocks(RELEASED)) == 1
        assert words in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.mark.cuda
def test_the_first_releases_cuda_examples_run(monkeypatch):
    run_page(RELEASED, lambda code: not NEEDS_CUDA.search(code), monkeypatch)


@pytest.mark.host
@pytest.mark.parametrize(
    "path", [p for p in sorted(ROOT.glob("packages/*/src/**/*.py")) if docstrings(p)], ids=relative
)
def test_a_modules_doctests_pass(path):
    parts = path.relative_to(ROOT).with_suffix("").parts[3:]
    module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    for block in docstrings(path):
        check_transcript(path, block, dict(vars(module)))


@pytest.mark.host
def test_the_home_page_links_to_every_guide():
    linked = set(re.findall(r"\]\(([^)#]+)", (ROOT / "docs/index.md").read_text(encoding="utf-8")))
    guides = [*ROOT.glob("docs/users/*.md"), *ROOT.glob("docs/contributors/*.md")]
    assert {page.relative_to(ROOT / "docs").as_posix() for page in guides} <= linked


@pytest.mark.host
def test_the_pages_that_code_names_exist():
    folders = ("packages", "benchmarks", "examples", "tools")
    text = "".join(path.read_text(encoding="utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = set(re.findall(r"(?<![\w/])docs/[\w/-]+\.\w+", text))
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.host
def test_every_link_leads_to_a_file_and_a_heading():
    broken = set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.add(f"{relative(page)}: {path}#{anchor}".rstrip("#"))
    assert not broken, "\n".join(sorted(broken))


@pytest.mark.host
@pytest.mark.parametrize(
    ("code", "error", "message"),
    [("1 / (x - 2)", ZeroDivisionError, "division by zero"), (">>> x + 2\n5", AssertionError, r"line 6.*Got:\s+4")],
    ids=["an exception", "a wrong output"],
)
def test_a_broken_example_is_caught(code, error, message, monkeypatch, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n>>> x = 2\n```\n\n```python\n{code}\n```\n")
    with pytest.raises(error, match=re.compile(message, re.DOTALL)):
        run_page(page, NEEDS_CUDA.search, monkeypatch)
