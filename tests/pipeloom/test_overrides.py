import json
from pathlib import Path

import pytest

from conf.errors import UserError
from conf.limits import walk
from conf.schema import Config
from pipeloom.settings.overrides import load_config, load_requests
from pipeloom.settings.usage import group_options
from training.job.resolve import plan_job


def load(*arguments):
    return load_config(list(arguments), "train")


def test_every_published_layout_passes_as_typed():
    file = Path(__file__).parent.parent / "model/layout/published_layouts.json"
    texts = [case["layout"] for case in json.loads(file.read_text())]
    texts = [text for text in texts if isinstance(text, str)]
    assert len(texts) > 20
    for text in texts:
        assert load(f"parallel.layout={text}").parallel.layout == text


@pytest.mark.parametrize(
    "layout",
    [
        "E,t|(t)*1,L",
        "'Et|tL'",
        r"Et\|tL",
        "[[embedding,decoder],[decoder,loss]]",
        "[[embedding, layers.0], [layers.1, norm, lm_head]]",
        "[{stage: 1, modules: [layers.1,norm,output]}, {stage: 0, modules: [embedding,layers.0]}]",
    ],
)
def test_each_form_of_layout_on_a_command_line(layout):
    job = plan_job(load("parallel.pp=2", f"parallel.layout={layout}"))
    assert job.config.parallel.layout == "Et|tL"


@pytest.mark.parametrize(
    ("typed", "sources"),
    [
        ("my notes (é).txt", ["my notes (é).txt"]),
        ("[a.txt,b c.txt]", ["a.txt", "b c.txt"]),
        ("a.txt,b.txt", ["a.txt", "b.txt"]),
        ("[*.txt, données/*.jsonl]", ["*.txt", "données/*.jsonl"]),
        ("[{path:é,weight:2},{path: b, weight: 0.5}]", [
            {"path": "é", "weight": 2}, {"path": "b", "weight": 0.5}
        ]),
    ],
)  # fmt: skip
def test_paths_as_people_type_them(typed, sources):
    assert load(f"data.sources={typed}").data.sources == sources


@pytest.mark.parametrize("text", ["my run (é)", "a,b", "lr=3e-4", "007", "it's", "C:\\runs\\"])
def test_text_stays_text(text):
    assert load(f"run.dir={text}").run.dir == text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.step=3", "train.step is not a config key\nDid you mean train.steps"),
        ("+train.step=3", "train.step is not a config key"),
        ("pp=2", "Did you mean parallel.pp"),
        ("train.steps=many", "train.steps: .*'many'"),
        ("train.steps=1.5", "train.steps: "),
        ("train.steps=0", "train.steps is 0, but must be at least 1"),
        ("optim.lr=nan", "must be a finite number"),
        ("parallel.schedule=zb", "one of 1f1b, gpipe, zero_bubble, zbv, auto"),
        ("+experiment=llama", "no config 'experiment/llama'\n.*llama_pp4"),
        ("model=huge", "no config 'model/huge'\n.*llama3_8b"),
        ("train.steps", "not an override"),
        ("optim.lr=1,2", "several values"),
        ("hydra.run.dir=x", "Use run.dir"),
        ("--steps=3", "unrecognized arguments"),
        ("--config-dir=nowhere", "not a folder"),
        ("run.dir=${nothing}", "run.dir: "),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(UserError, match=words):
        load(*arguments.split())


def test_a_multirun_sweeps_numbers_and_layouts():
    arguments = ["-m", "optim.lr=0.1,0.2", "parallel.layout=Et|t,L,even,E(t|)*2L"]
    configs = [request.config for request in load_requests(arguments, "train")]
    assert [(config.optim.lr, config.parallel.layout) for config in configs] == [
        (lr, layout) for lr in (0.1, 0.2) for layout in ("Et|t,L", "even", "E(t|)*2L")
    ]


def own_experiment(folder, text, encoding="utf-8"):
    (folder / "experiment").mkdir(parents=True)
    (folder / "experiment/mine.yaml").write_bytes(text.encode(encoding))
    return load("--config-dir", str(folder), "+experiment=mine")


MINE = "# @package _global_\ndefaults:\n  - llama_pp4\n  - _self_\ntrain:\n  steps: 7\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MINE, "utf-8"),
        (MINE.replace("\n", "\r\n"), "utf-8-sig"),
        (MINE, "utf-16"),
        (f"---\n# é\n{MINE}", "utf-8"),
        (MINE.partition("\n")[2], "utf-8"),
    ],
)
def test_a_users_own_experiment_as_editors_save_it(tmp_path, text, encoding):
    config = own_experiment(tmp_path / "my configs (é)", text, encoding)
    assert (config.train.steps, config.parallel.pp) == (7, 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MINE.replace("steps", "step"), "train.step is not a config key"),
        ("\n", "mine.yaml is empty"),
        (MINE + " seed: [", "mine.yaml"),
    ],
)
def test_mistakes_in_a_users_experiment(tmp_path, text, words):
    with pytest.raises(UserError, match=words):
        own_experiment(tmp_path, text)


def test_help_lists_every_key_and_experiment(capsys):
    with pytest.raises(SystemExit, match="0"):
        load("--help")
    text = capsys.readouterr().out
    assert all(f"  {key}=" in text for key, _, _ in walk(Config()))
    assert all(name in text for name in group_options("experiment"))
