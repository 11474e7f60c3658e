"""The docs name all that there is, and nothing that there is not. `mkdocs build --strict` checks their own links."""

import dataclasses
import importlib
import pkgutil
import re

import pytest
import typer
from docs.pages import BLOCK, PAGES, ROOT, read

from apl_agents.registry import AGENTS
from apl_app.cli import app
from apl_bench.experiment import shipped_experiments
from apl_gym.config.env_settings import EnvSettings
from apl_gym.learners import LEARNERS

PACKAGES = ("apl_gym", "agents", "benchmarks", "apl_app", "examples")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_api_reference_has_every_exported_name():
    names = [name for page in PAGES for name in re.findall(r"^::: (\S+)", read(page), re.MULTILINE)]
    listed = {id(pkgutil.resolve_name(name)) for name in names}
    for package in ("apl_gym", "apl_gym.learners", "apl_gym.wrappers", "apl_agents"):
        exported = [f"{package}.{name}" for name in importlib.import_module(package).__all__]
        assert [name for name in exported if id(pkgutil.resolve_name(name)) not in listed] == []


def test_the_command_reference_has_every_command():
    listed = re.findall(r"<!-- flags of apl (\w+) -->", read("docs/reference/commands.md"))
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/reference/agents.md", list(AGENTS)),
        ("docs/reference/learners.md", list(LEARNERS)),
        ("docs/reference/environment.md", [field.name for field in dataclasses.fields(EnvSettings)]),
    ],
)
def test_a_reference_page_names_every_choice(page, names):
    assert [name for name in names if f"`{name}`" not in read(page)] == []


def test_every_shipped_experiment_is_listed():
    assert all(f"| `{name}` |" in read("docs/how-to/run-experiments.md") for name in shipped_experiments())


@pytest.mark.parametrize("page", PAGES)
def test_dotted_names_exist(page):
    for name in re.findall(r"`(apl_(?:gym|agents|bench|app)(?:\.\w+)+)", read(page)):
        pkgutil.resolve_name(name)


def test_the_paper_to_code_tables_name_real_code():
    tables = re.findall(r"in `(apl_[\w.]+)` \|\n((?:\|.*\n)+)", read("docs/reference/methods.md"))
    assert len(tables) == 3
    for package, rows in tables:
        for row in rows.splitlines():
            for name in re.findall(r"`([\w.]+)`", row.split("|")[-2]):
                pkgutil.resolve_name(f"{package}.{name}")


def test_the_architecture_page_names_every_package():
    text = read("docs/reference/architecture.md")
    folders = {file.parent.name for top in PACKAGES for file in (ROOT / top).rglob("__init__.py")}
    assert [name for name in sorted(folders) if not re.search(rf"\b{name}[/`]", text)] == []


def test_the_readme_and_the_source_point_at_pages_that_exist():
    sources = [file for top in PACKAGES for file in (ROOT / top).rglob("*") if file.suffix in (".py", ".toml", ".html")]
    for file in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sources]:
        for page, anchor in re.findall(r"\b(docs/[\w/-]+\.\w+)(?:#([\w-]+))?", file.read_text(encoding="utf-8")):
            assert (ROOT / page).is_file(), f"{file} names {page}"
            assert not anchor or anchor in anchors(page), f"{file} names {page}#{anchor}"
