"""Models and tokenizers by name: the Hub's real client, against a server on loopback."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from checkpoint.huggingface import weights
from checkpoint.huggingface.carried import GENERATION, read_model_files
from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.repository import CONFIG, INDEX, Repository
from checkpoint.huggingface.weights import fetch_weights
from data import hub as hub_module
from data.tokenizing.tokenizer import load_tokenizer
from model.families.llama import Llama
from pipeloom.settings.overrides import load_config
from support import progress
from support.errors import UserError
from support.log import held_back
from tests.checkpoint.huggingface.models import edit_json, random_model
from tests.data.helpers import save_tokenizer, train_tokenizer
from tests.hub_server import CUT, DROP, NAME, HubServer
from training.job.resolve import resolve_job

SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
STOP = 1  # the id of the token that only tokenizer_config.json names as the end


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    random_model(vocab_size=600).save_pretrained(folder, max_shard_size="100KB")
    save_tokenizer(folder, train_tokenizer("gpt2", ["</s>", "<stop>"]), eos_token="<stop>")
    for unwanted in ("consolidated.safetensors", "pytorch_model.bin"):
        (folder / unwanted).write_text(unwanted)
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """The client reads HF_ENDPOINT and HF_HOME as it is imported, so this process is patched."""
    server = HubServer()
    server.first = server.push(published, "v1", "refs/pr/1")
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "home/hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
    monkeypatch.setattr(progress, "_FIRST_S", 1000)
    yield server
    server.close()


@pytest.fixture
def go_offline(monkeypatch):
    return partial(monkeypatch.setattr, constants, "HF_HUB_OFFLINE", True)


def fetched(name=NAME):
    """The commit of the weights."""
    return fetch_weights(name, read_pretrained(name).architecture).name


def download_whole(hub):
    snapshot_download(NAME, endpoint=hub.url)


def push_another(hub, published, folder):
    shutil.copytree(published, folder)
    edit_json(folder / CONFIG, rms_norm_eps=0.5)
    edit_json(folder / SETTINGS, eos_token="</s>")
    return hub.push(folder)


def test_a_name_downloads_only_the_config_and_the_listed_weights(hub, published):
    read_pretrained(NAME)
    assert hub.downloaded() == {CONFIG}
    fetched()
    shards = {path.name for path in published.glob("model-*")}
    assert len(shards) > 1
    assert hub.downloaded() == {CONFIG, INDEX, *shards}


@pytest.mark.parametrize(
    ("load", "file", "method", "fault"),
    [
        *[(load_tokenizer, SETTINGS, "HEAD", fault) for fault in (429, 502, DROP)],
        *[(load_tokenizer, SETTINGS, "GET", fault) for fault in (429, 502, DROP)],
        (load_tokenizer, TEMPLATE, "HEAD", 403),
        (load_tokenizer, "tokenizer.json", "HEAD", 502),
        (fetched, CONFIG, "HEAD", DROP),
        (fetched, "model.safetensors", "HEAD", 429),
        (fetched, INDEX, "HEAD", 502),
    ],
)
def test_a_failure_is_one_error_and_leaves_no_false_record(hub, load, file, method, fault):
    hub.fail(file, fault, method)
    cause = "" if fault == DROP else fault
    with pytest.raises(UserError, match=rf"^.*{NAME}: downloading its {file} .*{cause}\n.*\.$"):
        load(NAME)
    hub.fail(file, None)
    assert fetched() == hub.first if load is fetched else load_tokenizer(NAME).eod_id == STOP


@pytest.mark.parametrize(
    ("fault", "method"), [(429, "HEAD"), (DROP, "HEAD"), (502, "GET"), (CUT, "GET")]
)
def test_one_failure_is_outlasted(hub, fault, method):
    hub.fail(SETTINGS, fault, method, times=1)
    assert load_tokenizer(NAME).eod_id == STOP


def test_a_mirror_s_plain_404_means_absent(hub):
    hub.fail(TEMPLATE, 404)
    assert load_tokenizer(NAME).eod_id == STOP


def test_further_templates_are_found_by_the_list_and_code_is_never_fetched(hub):
    more = {TEMPLATE: b"a", "additional_chat_templates/tools.jinja": b"b", "merges.txt": b"c"}
    hub.commits[hub.first] |= more | {"additional_chat_templates/x.py": b"", "tokenization.py": b""}
    assert more.items() <= load_tokenizer(NAME).files().items()
    assert hub.downloaded() == {*more, SETTINGS, "tokenizer.json"}


def test_generation_settings_are_missed_offline_with_a_notice_and_else_with_an_error(
    hub, go_offline
):
    hub.fail(GENERATION, 502)
    with pytest.raises(UserError, match=f"downloading its {GENERATION} failed"):
        read_model_files(NAME, Llama())
    go_offline()
    with held_back() as notices:
        assert GENERATION not in read_model_files(NAME, Llama())
    assert f"will have no {GENERATION}" in notices[0]


def test_a_revision_pins_model_and_tokenizer_online_and_offline(
    hub, published, tmp_path, go_offline
):
    fetched(), load_tokenizer(NAME)
    second = push_another(hub, published, tmp_path / "second")
    for _ in ("online", "offline"):
        assert (fetched(), load_tokenizer(NAME).eod_id) == (second, 0)
        for revision in ("v1", "refs/pr/1", hub.first):
            name = f"{NAME}@{revision}"
            assert (fetched(name), load_tokenizer(name).eod_id) == (hub.first, STOP)
        go_offline()


def test_a_push_between_two_files_mixes_no_commits(hub, published, tmp_path):
    def push_once(method, file):
        if method == "GET" and len(hub.commits) == 1:
            push_another(hub, published, tmp_path / "second")

    hub.fault = push_once
    repository = Repository(NAME)
    assert {repository.file(name).parent.name for name in (CONFIG, INDEX)} == {hub.first}
    assert load_tokenizer(repository.pinned_name).eod_id == STOP
    assert fetched() != fetched(repository.pinned_name) == hub.first


@pytest.mark.parametrize("more", [[], [f"data.tokenizer={NAME}"]])
def test_a_job_reads_one_commit(hub, published, tmp_path, more):
    def push_once(method, file):
        if method == "GET" and len(hub.commits) == 1:
            push_another(hub, published, tmp_path / "second")

    hub.fault = push_once
    (tmp_path / "text.txt").write_text("Some words to train on.\n" * 200)
    data = [f"data.sources=[{tmp_path}/text.txt]", "train.seq_len=8", "train.eval_every=0"]
    job = resolve_job(load_config([f"model.init_from={NAME}", *data, *more], "train"))
    assert job.origin.folder.name == hub.first
    assert job.tokenizer_fingerprint == load_tokenizer(str(published)).fingerprint


@pytest.mark.system
def test_a_whole_download_loads_offline_by_the_client_s_variables(hub, go_offline):
    download_whole(hub)
    hub.requests.clear()
    command = [sys.executable, "-m", "pipeloom", "plan", "--json", f"model.init_from={NAME}@main"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    planned = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert planned.returncode == 0, planned.stderr
    assert json.loads(planned.stdout)
    go_offline()
    assert (fetched(), load_tokenizer(NAME).eod_id, hub.requests) == (hub.first, STOP, [])


def test_offline_the_cache_s_list_tells_absent_from_not_downloaded(hub, go_offline, capsys):
    if not hasattr(sys.modules["huggingface_hub"], "get_cached_repo_tree"):
        pytest.skip("this client keeps no list")
    download_whole(hub)
    go_offline()
    capsys.readouterr()
    load_tokenizer(NAME)
    assert capsys.readouterr().err == ""
    Repository(NAME).file(SETTINGS).unlink()
    with pytest.raises(UserError, match=f"HF_HUB_OFFLINE is set, and its {SETTINGS} is not in"):
        load_tokenizer(NAME)


def test_offline_a_cache_without_records_loads_if_it_has_all_that_is_needed(hub, go_offline):
    for name in hub.commits[hub.first]:
        hf_hub_download(NAME, name)
    go_offline()
    assert (fetched(), load_tokenizer(NAME).eod_id) == (hub.first, STOP)
    Repository(NAME).file(SETTINGS).unlink()
    with pytest.raises(UserError, match=f"its {SETTINGS} is not in"):
        load_tokenizer(NAME)
    shard = next(Repository(NAME).file(INDEX).parent.glob("model-*"))
    shard.unlink()
    with pytest.raises(UserError, match=f"its {shard.name} is not in"):
        fetched()


@pytest.mark.parametrize("fault", [429, DROP])
def test_while_the_hub_fails_the_cached_commit_is_used_and_named(hub, capsys, fault):
    fetched(), load_tokenizer(NAME)
    assert "cached" not in capsys.readouterr().err
    hub.fault = lambda method, file: fault
    assert (fetched(), load_tokenizer(NAME).eod_id) == (hub.first, STOP)
    assert f"Using the cached {NAME}@{hub.first}: " in capsys.readouterr().err


@pytest.mark.parametrize("load", [read_pretrained, load_tokenizer])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("made-up/typo", "neither a folder nor a model"),
        ("made up", "neither a folder nor a model"),
        (f"{NAME}@v2", "no revision v2 of it"),
        (f"{NAME}@", "no revision follows"),
        (f"{NAME}@empty", r"the Hub has no \w+.json"),
    ],
)
def test_a_wrong_name_is_one_message(hub, tmp_path, load, name, words):
    (tmp_path / "empty").mkdir()
    hub.push(tmp_path / "empty", "empty")
    with pytest.raises(UserError, match=rf"^.*{words}.*\n.*\.$"):
        load(name)


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_hub(hub, tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(UserError, match="set HF_HOME"):
        read_pretrained(NAME)


def test_slow_downloads_and_checks_are_reported(hub, monkeypatch):
    said, heard = [], threading.Condition()

    def notify(message):
        with heard:
            said.append(message)
            heard.notify_all()

    def wait_for(words):
        with heard:
            heard.wait_for(lambda: words in str(said), timeout=20)

    def hold(method, file):
        wait_for(" files of" if file.startswith("model-") else f"downloading {file} of")

    monkeypatch.setattr(progress, "_FIRST_S", 0)
    for module in (hub_module, weights):
        monkeypatch.setattr(module, "progress", partial(progress.progress, write=notify))
    monkeypatch.setattr(weights, "_check_tensors", lambda *_: wait_for("checking"))
    hub.fault = hold
    fetched()
    for words in (f"{CONFIG} of {NAME},", f" files of {NAME}: 0%", "checking the weights of"):
        assert words in str(said)
