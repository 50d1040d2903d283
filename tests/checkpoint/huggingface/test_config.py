import json

import pytest
import transformers

from checkpoint.huggingface.config import read_pretrained
from support.errors import UserError
from tests.checkpoint.huggingface.models import BASE, SHAPE


def write(folder, encoding="utf-8", **changes):
    document = {"model_type": "llama", **SHAPE, **changes}
    text = json.dumps({key: value for key, value in document.items() if value is not ...}, indent=1)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    return str(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(tmp_path, encoding):
    pretrained = read_pretrained(write(tmp_path, encoding))
    assert (pretrained.architecture, pretrained.max_positions) == (BASE, 256)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_mean_what_they_mean_to_transformers(tmp_path, family):
    absent = {"num_key_value_heads": ..., "max_position_embeddings": ..., "sliding_window": None}
    write(tmp_path, model_type=family, hidden_size=128, num_attention_heads=64, **absent)
    ours, theirs = read_pretrained(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.architecture.num_kv_heads == theirs.num_key_value_heads
    assert ours.architecture.head_dim == getattr(theirs, "head_dim", 2)
    assert ours.architecture.norm_eps == theirs.rms_norm_eps
    assert ours.architecture.tie_embeddings == theirs.tie_word_embeddings
    assert ours.architecture.rope.theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    "kind",
    [
        *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "glm4_moe_lite"),
        *("gemma4_text", "gemma4_unified_text"),
    ],
)
def test_a_short_config_means_what_transformers_makes_of_it(tmp_path, kind):
    absent = dict.fromkeys(["num_key_value_heads", "max_position_embeddings"], ...)
    heads = {"num_attention_heads": 20 if "glm" in kind else 16, "num_hidden_layers": 7}
    write(tmp_path, model_type=kind, hidden_size_per_layer_input=0, **absent, **heads)
    short = read_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert short == read_pretrained(tmp_path)


QWEN_WINDOW = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16}
GEMMA4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
QWEN3_5 = {"model_type": "qwen3_5_text"}
GLM_FLASH = {"model_type": "glm4_moe_lite", "num_key_value_heads": 4}
PACKED_INT8 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 8}}},
}
REFUSED = [
    ("model_type is 'gemma'", {"model_type": "gemma"}),
    ("model_type is None", {"model_type": ...}),
    ("LlamaForTokenClassification", {"architectures": ["LlamaForTokenClassification"]}),
    ("id2label has several", {"architectures": ["LlamaForSequenceClassification"]}),
    ('hidden_act is "gelu"', {"hidden_act": "gelu"}),
    ("attention_dropout is 0.1", {"attention_dropout": 0.1}),
    ("is_causal is false", {"is_causal": False}),
    ("quantization_config", {"quantization_config": {"bits": 4}}),
    ("configuration_files", {"configuration_files": ["config.4.0.0.json"]}),
    ("partial_rotary_factor is 0.5", {"partial_rotary_factor": 0.5}),
    ("partial_rotary_factor is 0.5", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
    ("rope_type is 'dynamic'", {"rope_scaling": {"type": "dynamic", "factor": 2}}),
    ("rope_type is 'longrope'", {"rope_parameters": {"rope_type": "longrope"}}),
    ("differ by layer type", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
    ("factor is missing", {"rope_scaling": {"type": "linear"}}),
    ("rope_scaling is 2", {"rope_scaling": 2}),
    ("layer_types", {"layer_types": ["linear_attention"] * 2}),
    ("hidden_size is missing", {"hidden_size": ...}),
    ('vocab_size is "many"', {"vocab_size": "many"}),
    ("rms_norm_eps is NaN", {"rms_norm_eps": float("nan")}),
    ('tie_word_embeddings is "false"', {"tie_word_embeddings": "false"}),
    ("does not divide", {"num_key_value_heads": 3}),
    ("head_dim is odd", {"head_dim": 7}),
    ("over the limit", {"num_hidden_layers": 10**9}),
    ("per_layer_config", {"per_layer_config": {"0": {"head_dim": 4}}}),
    ("hidden_size_per_layer_input is set.*E2B and E4B", {"model_type": "gemma4_text"}),
    ("num_kv_shared_layers is set.*share keys", {**GEMMA4, "num_kv_shared_layers": 1}),
    ('use_bidirectional_attention is "all"', {**GEMMA4, "use_bidirectional_attention": "all"}),
    ("per_layer_config may only", {**GEMMA4, "per_layer_config": {"0": {"head_dim": 4}}}),
    ("global_head_dim is odd", {**GEMMA4, "global_head_dim": 7}),
    ("swiglu_limit is 9", {"model_type": "gpt_oss", "swiglu_limit": 9}),
    ("linear_num_key_heads does not divide", {**QWEN3_5, "linear_num_key_heads": 5}),
    ("layer_types may hold only linear", {**QWEN3_5, "layer_types": ["sliding_attention"] * 2}),
    ("attn_output_gate is false", {**QWEN3_5, "attn_output_gate": False}),
    ("mtp_num_hidden_layers is 2", {**QWEN3_5, "mtp_num_hidden_layers": 2}),
    ("mlp_layer_types", {**GLM_FLASH, "mlp_layer_types": ["sparse", "dense"]}),
    ("text_config is missing", {"model_type": "qwen3_5"}),
    (
        "ForTokenClassification",
        {"model_type": "qwen3_5", "architectures": ["ForTokenClassification"]},
    ),
    ('model_type is "llama"', {"model_type": "gemma3", "text_config": {"model_type": "llama"}}),
    ("num_bits is 8", {"quantization_config": PACKED_INT8}),
]


@pytest.mark.parametrize(("words", "changes"), REFUSED, ids=[words for words, _ in REFUSED])
def test_what_we_would_compute_differently_is_refused_by_name(tmp_path, words, changes):
    with pytest.raises(UserError, match=words):
        read_pretrained(write(tmp_path, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "sliding_window": 256},
        {**QWEN_WINDOW, "use_sliding_window": False, "max_window_layers": 0},
        {**QWEN_WINDOW, "max_window_layers": 2},
        {**QWEN_WINDOW, "max_window_layers": 0, "layer_types": ["full_attention"] * 2},
        {"architectures": ["LLaMAForCausalLM"], "rope_scaling": None, "pretraining_tp": 2},
    ],
)
def test_settings_with_no_effect_are_accepted(tmp_path, changes):
    pretrained = read_pretrained(write(tmp_path, **changes))
    assert pretrained.max_positions == 256


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 16}, [16, 16]),
        ({"model_type": "mistral"}, [4096, 4096]),
        ({**QWEN_WINDOW, "max_window_layers": 1}, [None, 16]),
        ({**QWEN_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}, [16, None]),
        ({**QWEN_WINDOW, "use_sliding_window": False, "max_window_layers": 0}, [None, None]),
    ],
)
def test_windows_are_read_layer_by_layer_and_leave_the_context_alone(tmp_path, changes, windows):
    pretrained = read_pretrained(write(tmp_path, **changes))
    assert [layer.attention.window for layer in pretrained.architecture.specs.layers] == windows
    assert pretrained.max_positions == 256


def test_a_path_that_is_no_model_is_named(tmp_path):
    with pytest.raises(UserError, match=r"has no config\.json"):
        read_pretrained(tmp_path)
    with pytest.raises(UserError, match="is not a folder"):
        read_pretrained(tmp_path / "typo")
    for text, words in [("{,}", "cannot read config.json.*line 1"), ("[]", "not a JSON object")]:
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(UserError, match=words):
            read_pretrained(tmp_path)
