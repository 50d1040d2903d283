"""A model comes out as it went in. Jobs are resolved and saved in this process, with no step."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import transformers

from checkpoint.damage import DamagedCheckpoint
from checkpoint.huggingface.export import export
from checkpoint.manifest import RunState, read_manifest
from checkpoint.save import Saver
from data.stream import TrainingStream
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint import runs
from tests.checkpoint.huggingface.models import ORIGINAL, edit_json, random_model
from tests.data.helpers import read_megatron, write_jsonl, write_megatron
from tests.data.test_inference_ids import LISTED, SETUPS, TEXTS, made
from training.job.resolve import resolve_job

CONFIG, GENERATION, SETTINGS = "config.json", "generation_config.json", "tokenizer_config.json"
STOPS = [301, 302, 303]
OPAQUE = {
    "chat_template.jinja": b"{{ bos_token }}{{ messages[0].content }}\r\n",
    "additional_chat_templates/tool use.jinja": b"tools",
    "chat_template.json": b'{"chat_template": "x"}',
    "tokenizer.model": b"\xff\x00",
    "merges.txt": b"a b\n",
}
SOURCE = "model.init_from=source"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("source")
    ids = {"bos_token_id": 0, "eos_token_id": STOPS, "pad_token_id": 2, "vocab_size": 610}
    model = random_model("mistral", sliding_window=48, max_position_embeddings=384, **ids)
    model.save_pretrained(folder)
    edit_json(folder / CONFIG, ours={"unknown": [1]}, rope_theta=1e4, rope_scaling=None)
    edit_json(folder / GENERATION, do_sample=True, temperature=0.6, max_length=384)
    settings = {"added_tokens_decoder": LISTED, "bos_token": "<s>", "model_max_length": 384}
    made(folder, "llama3", ["<s>"], settings | {"truncation_side": "left"})
    (folder / "additional_chat_templates").mkdir()
    for name, content in OPAQUE.items():
        (folder / name).write_bytes(content)
    write_jsonl(Path("text.jsonl"), TEXTS * 3)
    return folder


def resolved(*overrides):
    usual = ["data.sources=[text.jsonl]", "train.seq_len=32", "train.eval_every=0"]
    return resolve_job(load_config([*usual, "train.device=cpu", *overrides], "train"))


def saved(job, files=None, step=1):
    stream = TrainingStream(job.corpus, 32, 1, 0, 0, 1)
    stream.skip()
    model, config = job.setup.architecture, asdict(job.config)
    state = RunState(step, 32, step, "id", stream.state(), config, model, job.tokenizer_fingerprint)
    weights = runs.blank(architecture=model, kinds=["weight"])
    for piece in weights["weight"]:
        piece.tensor.zero_()
    writer = Saver(job.run_dir, 0, runs.alone, 0, False, files or job.tokenizer_files)
    writer.save(state, weights)
    return writer.wait()


def exported(job, dtype=torch.float32):
    export(read_manifest(saved(job, step=2)), Path("out"), dtype, 10**9)
    return Path("out")


def read(path):
    return json.loads(path.read_text())


def documents(job):
    return read_megatron(job.corpus.training[0].source.prefix)


@pytest.mark.parametrize(
    "later",
    [
        ["run.dir=run", "checkpoint.load=first"],
        ["run.dir=run", "checkpoint.load=first", "checkpoint.weights_only=true"],
        ["run.dir=first", SOURCE, "data.tokenizer=kept"],
    ],
)
def test_all_settings_pass_through_checkpoints(source, later):
    saved(resolved(SOURCE, "run.dir=first"))
    source = source.rename("kept")
    job = resolved(*later)
    out = exported(job)
    assert read(source / CONFIG).items() <= read(out / CONFIG).items()
    assert read(source / GENERATION) == read(out / GENERATION)
    for name in (*OPAQUE, SETTINGS, "tokenizer.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    names = [
        {p.name for p in each.iterdir() if "safetensors" not in p.name} for each in (source, out)
    ]
    assert names[0] == names[1]
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert documents(job)[:3] == [[*ids, 1] for ids in theirs(TEXTS).input_ids]
    assert theirs.chat_template.keys() == {"default", "tool use"}


def test_a_stored_class_that_gives_other_ids_is_not_exported():
    job = resolved(SOURCE, "run.dir=run")
    settings = json.loads(job.tokenizer_files[SETTINGS]) | {"tokenizer_class": "Qwen2Tokenizer"}
    stored = job.tokenizer_files | {SETTINGS: json.dumps(settings).encode()}
    export(read_manifest(saved(job, stored)), Path("out"), torch.float32, 10**9)
    assert read(Path("out", SETTINGS))["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_what_the_run_changed_wins_in_every_spelling(source):
    yarn = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 96}
    edit_json(source / CONFIG, rope_scaling=yarn, torch_dtype="float32", **{ORIGINAL: 96})
    changes = ["model.rope.kind=default", "model.rope.theta=5e5", "model.vocab_size=620"]
    job = resolved(SOURCE, *changes, "model.max_positions=768", "run.dir=run")
    out = exported(job, torch.bfloat16)
    rope = {"rope_type": "default", "rope_theta": 5e5}
    expected = read(source / CONFIG) | {
        "rope_theta": 5e5, "rope_scaling": None, "rope_parameters": rope, "vocab_size": 620,
        "max_position_embeddings": 768, "dtype": "bfloat16", "torch_dtype": "bfloat16",
    }  # fmt: skip
    del expected[ORIGINAL]
    assert read(out / CONFIG) == expected
    assert read(out / SETTINGS)["model_max_length"] == read(out / GENERATION)["max_length"] == 768


@pytest.mark.parametrize(
    ("kind", "settings", "ids"),
    [
        ("gpt2", {"bos_token": "<unk>"}, [2, 1, None, None]),
        ("llama3", {"bos_token": "<s>", "pad_token": "<new>"}, [0, STOPS, 603, [7]]),
        ("llama3", {"bos_token": "<s>", "eos_token": "<new>"}, [0, [603, *STOPS], 2, [7]]),
    ],
)
def test_another_tokenizer_brings_its_own_ids_and_files(source, kind, settings, ids):
    edit_json(source / GENERATION, suppress_tokens=[7])
    made(Path("other"), kind, [], settings | {"added_tokens_decoder": LISTED})
    out = exported(resolved(SOURCE, "data.tokenizer=other", "run.dir=run"))
    keys = ["bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens"]
    assert [read(out / GENERATION).get(key) for key in keys] == ids
    assert [read(out / CONFIG)[key] for key in keys[:3]] == ids[:3]
    assert not (out / "chat_template.jinja").exists()


def test_code_and_pickles_stay_behind_with_all_that_points_to_them(source):
    for name in ("modeling_own.py", "training_args.bin", "additional_chat_templates/own.py"):
        (source / name).write_text("raise SystemExit")
    edit_json(source / CONFIG, auto_map={"AutoModel": "modeling_own.Own"})
    edit_json(
        source / SETTINGS, auto_map={"AutoTokenizer": ["own.Own", None]}, tokenizer_class="Own"
    )
    job = resolved(SOURCE, "run.dir=run")
    out = exported(job)
    assert not [*out.rglob("*.py"), *out.rglob("*.bin")]
    assert "Own" not in (out / CONFIG).read_text() + (out / SETTINGS).read_text()


def test_carried_files_are_under_checksums():
    folder = saved(resolved(SOURCE, "run.dir=run"))
    edit_json(folder / "tokenizer" / GENERATION, temperature=2)
    with pytest.raises(DamagedCheckpoint, match=f"{GENERATION} fails its checksum"):
        read_manifest(folder)


@pytest.mark.system
def test_a_run_keeps_its_choice_of_a_start_token():
    first = resolved(SOURCE, "data.add_bos=false", "run.dir=run")
    saved(first)
    assert documents(resolved(SOURCE, "run.dir=run")) == documents(first)
    with pytest.raises(UserError, match="had no start token"):
        resolved(SOURCE, "run.dir=run", "data.add_bos=true")
    branch = resolved("checkpoint.load=run", "run.dir=new", "data.add_bos=true")
    assert branch.origin.new_tokenizer and documents(branch)[0] == [0, *documents(first)[0]]


@pytest.mark.parametrize("named", [[], ["data.tokenizer=source"]])
def test_a_run_of_the_first_release_keeps_its_tokens_in_later_checkpoints_too(source, named):
    # That release saw only tokenizer.json, did not split at "ect", and stored no rules.
    made(Path("seen"), *SETUPS["bos"])
    first = resolved(SOURCE, "data.tokenizer=seen", "data.add_bos=false", "run.dir=run")
    for folder in (source, Path("seen")):
        edit_json(folder / SETTINGS, pad_token="ect")
    saved(first, {path.name: path.read_bytes() for path in Path("seen").iterdir()})
    shutil.rmtree("seen")
    for step in (2, 3):
        job = resolved(SOURCE, "run.dir=run", *named)
        assert documents(job) == documents(first)
        assert job.tokenizer_fingerprint == first.tokenizer_fingerprint
        saved(job, step=step)
    anew = resolved("checkpoint.load=run", "checkpoint.weights_only=true", "run.dir=new", *named)
    assert documents(anew)[0][0] == 0


@pytest.mark.parametrize(("largest", "has_tokenizer"), [(256, True), (257, False)])
def test_tokens_of_an_unknown_tokenizer_are_exported_with_none(largest, has_tokenizer):
    shard = write_megatron("shard", [[1, largest] * 40])
    out = exported(resolved(f"data.sources=[{shard}]", "model.vocab_size=512", "run.dir=run"))
    assert (out / "tokenizer.json").exists() == (out / SETTINGS).exists() == has_tokenizer
    assert read(out / CONFIG)["eos_token_id"] == (256 if has_tokenizer else None)
