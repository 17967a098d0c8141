"""The manual's commands and examples run, its links lead somewhere, and its reference is complete."""

import importlib.util
import os
import re
import shlex
import shutil

import pytest

import commtrace
from commtrace import cli
from tests.support.manual import PAGES, blocks
from tests.support.ranks import LOOPBACK, ROOT, command, free_port

# tests/findings/test_pages.py and tests/test_quoted_output.py follow these from top to bottom.
FOLLOWED_ELSEWHERE = ("needless-communication", "regressions", "stragglers", "tutorial")

JOB = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
with torch.profiler.profile(record_shapes=True) as profile:
    for _ in range(13):
        dist.all_reduce(torch.ones(4))
        optimizer.step()
os.makedirs("traces", exist_ok=True)
profile.export_chrome_trace(f"traces/rank{dist.get_rank()}.json.gz")
dist.destroy_process_group()
"""


def commands_of(page):
    lines = [line for block in blocks(page, "sh", "") for line in block.splitlines()]
    return [line for line in lines if re.match(r"(\w+=\S+ )*(commtrace|torchrun) ", line)]


def on_this_host(line):
    """Its settings and its words, with two ranks in place of a cluster."""
    line = re.sub(r"--nnodes \d+ (.*) \.\.\.", r"\1", line).replace("/shared/", "")
    words = shlex.split(re.sub(r"--nproc-per-node \d+", "--nproc-per-node 2", line), comments=True)
    count = next(index for index, word in enumerate(words) if "=" not in word)
    return dict(word.split("=") for word in words[:count]), words[count:]


def launch(folder, settings, words):
    if words[0] == "torchrun":
        words = [
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            *words[1:],
        ]
    result = command("-m", *words, cwd=folder, **LOOPBACK | settings)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """What the README's first command leaves behind, which the other pages start from."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "train.py").write_text(JOB)
    shutil.copytree(ROOT / "examples", folder / "examples")
    launch(folder, *on_this_host(commands_of("README")[0]))
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_of(page) and page not in FOLLOWED_ELSEWHERE]
)
def test_a_pages_commands_run(page, first_run, tmp_path, monkeypatch):
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for line in commands_of(page)[page == "README" :]:
        if "hugging_face.py" in line and importlib.util.find_spec("transformers") is None:
            pytest.skip("needs transformers")
        settings, words = on_this_host(line)
        own = words[words.index("commtrace") + 1 :] if "commtrace" in words else ["run"]
        if own[0] in ("bench", "view", "watch"):
            # One takes minutes, and the others go on until something stops them. Their own tests run them.
            assert cli._parse(own)[1].command == own[0]
        elif own[0] == "run":
            launch(tmp_path, settings, words)
        else:
            assert cli.main(own) == 0, line


def run_examples(page, folder):
    home, namespace = os.getcwd(), {}
    os.chdir(folder)
    try:
        for example in blocks(page, "python"):
            exec(example, namespace)
    finally:
        os.chdir(home)


@pytest.mark.parametrize(("page", "written"), [("profiler", "profile-1.json"), ("reference", "a-1.pftrace")])
def test_a_pages_examples_run(page, written, two_ranks, tmp_path):
    two_ranks.run(run_examples, page, tmp_path)
    assert (tmp_path / written).stat().st_size > 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                name
            )


def test_the_index_lists_every_page():
    index = PAGES["index"].read_text(encoding="utf-8")
    assert [page for page in PAGES if f"{page}.md)" not in index] == ["README", "index"]


def test_the_reference_names_every_column_command_and_function():
    run = commtrace.load(ROOT / "tests/journals/v1")
    names = {*run.collectives.columns, *run.redistributions.columns, *run.groups.columns, *commtrace.__all__}
    names |= {f"commtrace {name}" for name in cli._COMMANDS}
    reference = PAGES["reference"].read_text(encoding="utf-8")
    assert {name for name in names if not re.search(rf"`{name}\b", reference)} == {"__version__"}
