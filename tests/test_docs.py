"""The documentation's examples run and print what they show, and its reference is current.

Each `python` block and each `sqltree` or `dbt` command of an `sh` block runs, in page order. A
`text` block that directly follows one is its standard output, where a line `...` omits lines.
With `SQLTREE_UPDATE_DOCS=1`, these tests rewrite the stale outputs and the reference pages.
"""

import inspect
import io
import os
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from reference_pages import (
    build_api_page,
    build_commands_page,
    get_parameter_names,
    list_public_members,
    parse_docstring,
)

from sqltree.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
UPDATE = os.environ.get("SQLTREE_UPDATE_DOCS") == "1"
DBT = os.environ.get("SQLTREE_TEST_DBT") or shutil.which("dbt")


def parse_page(page):
    return MarkdownIt().parse(page.read_text(encoding="utf-8"))


def list_commands(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [line for line in lines if re.match(r"(\S*/)?(sqltree|dbt) ", line)]


def list_examples(page):
    """Yield each runnable block of `page` with the block that shows its output, or None."""
    for block, following in pairwise([*parse_page(page), None]):
        if block.info == "python" or (block.info == "sh" and list_commands(block.content)):
            yield block, following if following and following.info == "text" else None


def run_dbt(arguments):
    """Run dbt if it is installed. Its output has timestamps, so it is not compared."""
    if DBT:
        command = [DBT, *arguments, "--no-send-anonymous-usage-stats"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
    return ""


def run_command(line):
    """Run a command in this process and return its output. `> file` is the only shell syntax."""
    program, *words = shlex.split(line, comments=True)
    if program == "dbt":
        return run_dbt(words)
    assert not {"|", "&&", ";", "<"} & set(words), "Put shell pipelines in a ```console block."
    arguments, output_file = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    expected_code = int(match[1]) if (match := re.search(r"# exit code (\d+)", line)) else 0
    assert result.exit_code == expected_code, f"{line}\n{result.output}"
    if output_file:
        Path(output_file).write_bytes(result.stdout_bytes)
    return "" if output_file else result.stdout


def run_example(page, block, namespace):
    if block.info == "sh":
        return "".join(map(run_command, list_commands(block.content)))
    with redirect_stdout(io.StringIO()) as output:
        exec(compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec"), namespace)
    return output.getvalue()


def split_lines(text):
    return [line.rstrip() for line in text.strip("\n").splitlines()]


def is_excerpt(shown, printed):
    pattern = "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in shown)
    return bool(re.fullmatch(pattern, "".join(line + "\n" for line in printed)))


def shorten_like(shown, printed):
    """Return `printed`, with as much omitted from its start or its end as `shown` omits."""
    if shown[:1] == ["..."] and shown[-1] != "...":
        return shorten_like(shown[::-1], printed[::-1])[::-1]
    if shown[-1:] != ["..."]:
        return printed
    length = len(shown) - 1
    blank_indexes = [index for index, line in enumerate(printed) if not line]
    if shown[-2:-1] == [""] and shown.count("") <= len(blank_indexes):
        length = blank_indexes[shown.count("") - 1] + 1
    return [*printed[:length], "..."] if length < len(printed) else printed


@pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(list_examples(page))], ids=lambda page: page.name
)
def test_examples_print_what_they_show(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)
    namespace, stale_blocks = {"__name__": "__main__"}, []
    for block, output_block in list_examples(page):
        printed = split_lines(run_example(page, block, namespace))
        if output_block and not is_excerpt(shown := split_lines(output_block.content), printed):
            stale_blocks.append((output_block.map, shown, shorten_like(shown, printed)))
    if UPDATE and stale_blocks:
        lines = page.read_text(encoding="utf-8").splitlines()
        for (start, end), _, printed in reversed(stale_blocks):
            lines[start + 1 : end - 1] = printed
        page.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return
    for (start, _), shown, printed in stale_blocks:
        assert "\n".join(shown) == "\n".join(printed), f"{page.name}:{start + 1} is stale"
    assert not stale_blocks
    if not DBT and re.search(r"^dbt ", page.read_text(encoding="utf-8"), re.MULTILINE):
        pytest.skip("Every example but dbt's passed. Set SQLTREE_TEST_DBT to a dbt executable.")


@pytest.mark.parametrize(
    ("name", "build_page"), [("api.md", build_api_page), ("commands.md", build_commands_page)]
)
def test_reference_page_is_current(name, build_page):
    page = ROOT / "docs" / name
    if UPDATE:
        page.write_text(build_page(), encoding="utf-8")
    assert page.read_text(encoding="utf-8") == build_page(), "Run with SQLTREE_UPDATE_DOCS=1."


def test_every_public_callable_documents_every_parameter():
    problems = []
    for name, member in list_public_members():
        description, documented = parse_docstring(member)
        expected = get_parameter_names(member)
        if not description:
            problems.append(f"{name} has no docstring")
        elif set(documented) != set(expected) or not all(documented.values()):
            problems.append(f"{name} documents {list(documented)}, but takes {expected}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_command_and_its_options_have_help(command):
    assert inspect.cleandoc(command.help or "")
    options = [each for each in command.params if isinstance(each, click.Option)]
    assert [option.name for option in options if not option.help] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    tokens = [token for block in parse_page(page) for token in block.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") or "" for token in tokens]
    paths = [target.partition("#")[0] for target in targets if ":" not in target]
    assert [path for path in paths if not (page.parent / path).exists()] == []
