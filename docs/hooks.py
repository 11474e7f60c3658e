"""MkDocs hooks that write the command reference, and bring the repository's files that pages link to into the site."""

import inspect
import posixpath
import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from apl_app.cli import app

ROOT = Path(__file__).resolve().parents[1]
RELATIVE_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+(?=[)#])")
COMMAND_MARK = re.compile(r"<!-- flags of apl (\w+) -->")


def on_files(files, config):
    """Add a page for each file outside docs/ that a page links to, such as an example or the changelog."""
    sources = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    while sources:
        source = sources.pop()
        for link in RELATIVE_LINK.findall(_as_markdown(source)):
            target = _resolve(link, source)
            if (
                (ROOT / target).is_file()
                and not target.startswith("docs/")
                and _site_path(target) not in files.src_uris
            ):
                files.append(File.generated(config, _site_path(target), content=_as_markdown(target)))
                sources.append(target)
    return files


def on_page_markdown(markdown, page, config, files):
    """Fill in the commands' flags, and point links, which are written for the repository, into the site."""
    here = page.file.src_uri
    source = here.removeprefix("repository/") if here.startswith("repository/") else f"docs/{here}"
    markdown = COMMAND_MARK.sub(lambda mark: describe_command(mark[1]), markdown)
    return RELATIVE_LINK.sub(
        lambda link: posixpath.relpath(_site_path(_resolve(link[0], source)), posixpath.dirname(here) or "."), markdown
    )


def describe_command(name):
    """Write a subcommand's help as Markdown: its summary, its usage and a table of its flags."""
    command = typer.main.get_command(app).commands[name]
    context = typer.Context(command, info_name=name)
    usage = " ".join(["apl", name, *command.collect_usage_pieces(context)])
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [f"| `{flag}` | {_escape(text)} |" for flag, text in records]
    summary = _escape(inspect.cleandoc(command.help))
    return "\n".join([summary, "", "```text", usage, "```", "", "| flag | meaning |", "|---|---|", *rows])


def _escape(text):
    """Keep help text from being read as Markdown, except for what it has in backticks."""
    return re.sub(r"(`[^`]*`)|[\[\]|*]", lambda found: found[1] or f"\\{found[0]}", text)


def _resolve(link, source):
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _site_path(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"


def _as_markdown(path):
    text = (ROOT / path).read_text(encoding="utf-8")
    language = {".py": "python", ".toml": "toml"}.get(Path(path).suffix, "text")
    return text if path.endswith(".md") else f"# {path}\n\n````{language}\n{text}````\n"
