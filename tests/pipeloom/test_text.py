"""Users' text stays text: on the command line, in files, in printed commands and saved configs."""

import io
import os
import subprocess
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from conf.schema import Config
from conf.values import walk, with_keys
from pipeloom.settings.overrides import load_config, load_requests
from pipeloom.settings.quoting import override, resume_command
from support.errors import UserError
from support.text import shell_line, shown
from training.saved_config import read_config, write_config

AWKWARD = [
    *"\t\n\r\x1b\x85\u2028\u3000\udcff é,:='\"\\$!#*&~[]{}()a0",
    *("${", "${x}", "\\${", "007", "1e3", "1.10", "1_0", "null", "None", "true", "no", ",path:"),
]
characters = st.integers(1, 0xD7FF).map(chr).filter(lambda c: c != "?")  # ??? is refused
texts = st.lists(st.sampled_from(AWKWARD) | characters, min_size=1, max_size=5).map("".join)


def load(*arguments):
    return load_config(list(arguments), "train")


def values(config, keys):
    return {key: value for key, value, _ in walk(config) if key in keys}


def pasted(line):
    """The words that bash gives a program."""
    assert shown(line) == line
    script = f"printf '%s\\0' {line}".encode()
    output = subprocess.run(["bash"], input=script, capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in output.split(b"\0")[:-1]]


def resumed(request, run_dir):
    program, command, *arguments = pasted(resume_command(request.arguments, run_dir))
    assert (program, command) == ("pipeloom", "train")
    return load(*arguments)


@pytest.mark.system
@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])  # shrinking takes minutes
@given(texts, st.lists(texts, min_size=12, max_size=12))
@example("a ${b} ${\t\u3000\udcff,'\"=\n\\", AWKWARD)
def test_the_resume_command_and_the_saved_config_give_the_same_job(name, tags):
    wanted = {
        "wandb.name": name,
        "wandb.entity": tags[0],
        "wandb.tags": tags,
        "data.sources": [tags[1], {"path": tags[2], "weight": 0.5}],
        "model.options": {"words": tags},
    }
    with TemporaryDirectory() as folder:
        run_dir = Path(folder, f"run{name.replace('/', '')}")
        run_dir.mkdir()
        (request,) = load_requests([override(*item) for item in wanted.items()], "train")
        assert values(request.config, wanted) == wanted
        job = with_keys(request.config, {"run.dir": str(run_dir)})
        assert resumed(request, run_dir) == job

        write_config(run_dir, job)
        assert read_config(run_dir) == job
        assert load(f"--config-path={run_dir}") == job


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        (
            ["wandb.name=cost \\${x}", "wandb.tags=[1.10, true,null,1e3]", "data.sources=[2024]"],
            ["cost ${x}", ["1.10", "true", "null", "1e3"], ["2024"]],
        ),
        (
            ["--wandb.name=1e3", "--wandb.tags=[1.10]", "data.sources=[{path:1.10,weight:2}]"],
            ["1e3", ["1.10"], [{"path": "1.10", "weight": 2}]],
        ),
        (
            [
                "wandb.name=${train.seed} (é)",
                "wandb.tags=[é,no,&a,'b,*c']",
                "data.sources=010,1.10",
            ],
            ["1234 (é)", ["é", "no", "&a", "b,*c"], ["010", "1.10"]],
        ),
        (
            ["wandb={name:1e3,tags:[1.10,a:1]}", "data={sources:[2024]}"],
            ["1e3", ["1.10", "a:1"], ["2024"]],
        ),
    ],
)
def test_text_on_the_command_line(typed, wanted):
    config = load(*typed)
    assert [config.wandb.name, config.wandb.tags, config.data.sources] == wanted


def test_text_in_a_users_files(tmp_path):
    files = {
        "experiment": "run: {dir: 007}\ndata: {sources: [2024, {path: 1.10, weight: 2}]}\n"
        "optim: {lr: 1e-3}\nhydra: {job: {chdir: false}}",
        "wandb": "name: true\ntags: [1e3, no, 12:30]\nentity: null",
    }
    for group, text in files.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    wanted = {
        "run.dir": "007",
        "data.sources": ["2024", {"path": "1.10", "weight": 2}],
        "optim.lr": 0.001,
        "wandb.name": "true",
        "wandb.tags": ["1e3", "no", "12:30"],
        "wandb.entity": None,
    }
    assert values(load(f"-cd={tmp_path}", "+experiment=mine", "+wandb=mine"), wanted) == wanted


@pytest.mark.system
@pytest.mark.parametrize(
    ("key", "typed", "wanted"),
    [
        ("wandb.name", r"1.10,a b\,c,'\${x}',null", ["1.10", "a b,c", "${x}", None]),
        ("wandb.name", r"a\,b", ["a,b"]),
        ("wandb.name", "range(1,3)", ["1", "2"]),
        ("wandb.tags", "[1.10],[a b,c]", [["1.10"], ["a b", "c"]]),
        ("parallel.layout", "[['embedding','loss']],Et|tL", ["[['embedding','loss']]", "Et|tL"]),
    ],
)
def test_the_resume_command_of_each_job_of_a_multirun(key, typed, wanted):
    requests = load_requests(["-m", f"{key}={typed}"], "train")
    for request, value in zip(requests, wanted, strict=True):
        assert values(request.config, [key]) == {key: value}
        assert resumed(request, Path("/r")) == with_keys(request.config, {"run.dir": "/r"})


def test_the_resume_command_lifts_a_stop_that_a_file_sets(tmp_path):
    write_config(tmp_path, with_keys(Config(), {"train.exit_at_step": 1, "train.steps": 7}))
    (request,) = load_requests(["-cp", str(tmp_path)], "train")
    train = resumed(request, tmp_path).train
    assert (train.exit_at_step, train.steps) == (None, 7)


def test_a_working_folder_with_an_open_interpolation(tmp_path, monkeypatch):
    folder = tmp_path / "a${b"
    folder.mkdir()
    monkeypatch.chdir(folder)
    write_config(folder, with_keys(Config(), {"train.steps": 7}))
    assert load("--config-path=.").train.steps == 7 and Path.cwd() == folder


def test_a_command_survives_an_output_that_has_only_ascii(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    line = shell_line(["données"])
    assert line.isascii() and pasted(line) == ["données"]


def test_a_config_saved_without_escapes_is_read_literally(tmp_path):
    config = with_keys(Config(), {"wandb.tags": ["1e3", "cost ${x}", "\\${", "${train.seed}"]})
    older = {key: value for key, value in asdict(config).items() if key != "plugins"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(older))
    assert read_config(tmp_path) == config


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("[", "while parsing"),
        ("name: mine", "not the config of a run"),
        ("launch: {nnodes: many}", "launch.nnodes: "),
    ],
)
def test_a_saved_config_that_cannot_be_read(tmp_path, text, words):
    if text:
        (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=f"config.yaml: .*{words}"):
        read_config(tmp_path)


@pytest.mark.system
def test_the_printed_config_loads_again(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        load("wandb.name=\\${", "--cfg=job")
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out)
    assert load(f"--config-path={tmp_path}").wandb.name == "${"
