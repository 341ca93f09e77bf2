"""The manual's samples run, its links lead somewhere, and it keeps up with the package."""

import ast
import importlib.util
import re
from typing import NamedTuple

import pytest

import nbgpu
from tests.kernel import PATIENCE, ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
NOT_RUN = {("ray.md", "needs a Ray cluster")}
BLOCK = re.compile(r"^(?:<!-- ([a-z ]+): ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


class Sample(NamedTuple):
    place: str
    code: str
    marks: dict[str, str]


def samples(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        mark, value, language, code = block.groups()
        assert mark in (None, "raises", "types", "needs", "not run"), (
            f"{page.name} has an unknown mark: {mark}"
        )
        marks = {mark: value} if mark else {}
        if re.search(r"--ray\b|\bray[=.]", code):
            marks = {"not run": "needs a Ray cluster"}
        if language == "python":
            line = text.count("\n", 0, block.start(4))
            yield Sample(f"{page.name}:{line}", code, marks)


def can_run(sample):
    library = sample.marks.get("needs")
    return "not run" not in sample.marks and (library is None or importlib.util.find_spec(library))


def runnable(page):
    return list(filter(can_run, samples(page)))


def run(notebook, sample):
    typed = sample.marks["types"].split("; ") if "types" in sample.marks else []
    cell = notebook.start(sample.code, stdin=bool(typed))
    for line in typed:
        notebook.client.get_stdin_msg(timeout=PATIENCE)
        notebook.client.input(line)
    return notebook.finish(cell)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.parent == DOCS))
        for page in filter(runnable, PAGES)
    ],
    ids=lambda page: page.name,
)
def test_a_pages_samples_run_and_print_what_they_say(page, new_notebook):
    notebook = new_notebook(CUDA_VISIBLE_DEVICES="")
    if not any("import nbgpu" in sample.code for sample in runnable(page)):
        notebook.run("import nbgpu")
    for sample in runnable(page):
        cell = run(notebook, sample)
        report = f"{sample.place}\n{cell.text}{cell.traceback}"
        assert cell.error == sample.marks.get("raises") and "UsageError" not in cell.stderr, report
        assert (" Warning: " in cell.stderr) == ("nbgpu warns" in sample.code), report
        for promised in re.findall(r"^ *print\(.*\)  # (.+)$", sample.code, re.M):
            assert promised in cell.stdout.splitlines(), report


def test_only_the_listed_samples_are_left_out():
    reasons = {(page.name, sample.marks.get("not run")) for page in PAGES for sample in samples(page)}
    assert {(page, reason) for page, reason in reasons if reason} == NOT_RUN


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page_and_notebook():
    files = {path.relative_to(ROOT).as_posix() for path in [*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")]}
    assert files - set(links(ROOT / "README.md")) == set()


def test_the_reference_names_everything_public():
    names = [f"nbgpu.{name}" for name in nbgpu.__all__]
    names += [
        name for kind in (nbgpu.Pool, nbgpu.Job, nbgpu.Results) for name in vars(kind) if name[0] != "_"
    ]
    text = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert [name for name in names if not hasattr(list, name) and name not in text] == []


def test_troubleshooting_quotes_messages_that_nbgpu_has():
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in (ROOT / "nbgpu").rglob("*.py")]
    strings = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    own = prose(DOCS / "troubleshooting.md").partition("## nbgpu's errors")[2]
    quoted = re.findall(r"^\| `([^`]+)`", own, re.M)
    assert quoted and [message for message in quoted if message not in strings] == []
