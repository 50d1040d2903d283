import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model.layout import Layout, even_layout, parse_layout
from support.errors import UserError

CLEAN = Layout(("Ett", "t", "t", "mL"))
MODULES = [
    ["embedding", "layers.0", "layers.1"],
    ["layers.2"],
    ["layers.3"],
    ["mtp.0", "norm", "lm_head"],
]
ENTRIES = [{"modules": MODULES[stage], "stage": stage} for stage in (2, 0, 3, 1)]


def refusal(value, pp=1, **counts):
    with pytest.raises(UserError) as caught:
        parse_layout(value, pp, **counts)
    return str(caught.value)


def marked(message):
    """The excerpt in a message, with «» around what its carets point at."""
    _, excerpt, carets, way_out = message.split("\n")
    assert way_out.endswith(".")
    start, end = carets.index("^"), len(carets)
    return f"{excerpt[2:start]}«{excerpt[start:end]}»{excerpt[end:]}"


@pytest.mark.parametrize(
    "value",
    [
        "Et*2|(t|)*2,mL",
        "E(t)(t)((|t)*1)*2|(m)L",
        " E t * 2 | ( t | ) * 2 m L\r\n",
        "Ett|\n\tt|\\\n  t|mL\n",
        "eTT|T|t|Ml",
        r"Et\*2\|\(t\\|\)*2mL",
        "'Ett|t|t|mL'",
        "\"'Ett|t|t|mL'\"",
        r"\"Ett|t|t|mL\"",
        "\ufeff\u201cEtt|t|t|mL\u201d\u00a0",
        "Et*02|t|(t*9|)*0t,*1|mL",
        [["embedding", "decoder", "decoder"], [" Decoder "], ["decoder"], ["mtp", "loss"]],
        MODULES,
        [["tok_embeddings", *MODULES[0][1:]], *MODULES[1:3], ["mtp.0", "norm", "output"]],
        [["embed_tokens", "decoder", "layers.1"], *MODULES[1:3], ["mtp", "loss"]],
        ENTRIES,
        str(MODULES),
        json.dumps(ENTRIES, indent=2),
        json.dumps(json.dumps(ENTRIES)),
        str(ENTRIES).replace("'", "").replace(" ", ""),
        "'[[embedding,decoder,decoder,],[decoder],[decoder],[mtp,loss],]'",
        str(ENTRIES).replace("'", "\u201d").replace(":", "\r\n\t:").upper(),
        "\ufeff" + str(MODULES).replace("'", "\u200b").replace("[", "\\["),
        str(MODULES).replace("',", ","),
        pytest.param(str(ENTRIES).replace(":", " " * 2000 + ":"), id="far colons"),
    ],
)
def test_every_spelling_gives_the_same_layout(value):
    assert parse_layout(value, 2, num_layers=4, mtp_layers=1) == CLEAN
    assert parse_layout(value, 4) == CLEAN


@pytest.mark.parametrize("pp", [1, 2, 4, 8])
def test_mtp_may_be_split_and_stages_may_be_empty(pp):
    assert parse_layout("E|(t|)*3,m|m||L", pp).stages == ("E", "t", "t", "t", "m", "m", "", "L")


def test_a_list_may_have_empty_stages():
    assert parse_layout([["embedding"], [], ["decoder", "loss"]], 3).stages == ("E", "", "tL")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Et*«1,2»L", "ambiguous"),
        ("Et*«1 2»L", "ambiguous"),
        ("E(tt)*2«*»3L", "ambiguous"),
        ("t«E»|tL", "does not start with the embedding"),
        ("|«E»tL", "does not start with the embedding"),
        ("«t»t|L", "does not start with the embedding"),
        ("Et|«L»t", "does not end with the loss"),
        ("Et|t«L»|", "does not end with the loss"),
        ("Et|«t»", "does not end with the loss"),
        ("(«E»t|)*2L", "second embedding"),
        ("Et«L»|tL", "loss before its end"),
        ("' E t*2 \\| m,«T» L'", "decoder layer after"),
        ("E(«t»m)*2L", "decoder layer after"),
        ("Et|«x»L", "unknown character, 'x'"),
        ("Et«\\»tL", "unknown character"),
        ("Et«*»-1L", "no count"),
        ("Et«*»", "no count"),
        ("E(«*»2)L", "nothing to repeat"),
        ("Et«2»L", "no '*'"),
        ("E«(»t|(t)L", "never closed"),
        ("Et«)»*2L", "closes nothing"),
    ],
)
def test_a_refusal_points_at_the_place_as_typed(text, problem):
    message = refusal(text.replace("«", "").replace("»", ""))
    assert problem in message.splitlines()[0]
    assert marked(message) == text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        ("[[embedding, layers.*], [loss]]", "wildcard, 'layers.*'"),
        ("[[embedding, *], [loss]]", "wildcard, '*'"),
        ("[[embedding, encoder], [loss]]", "unknown name, 'encoder'"),
        ("[[&a , embedding, loss]]", "unknown name, '&a'"),
        ("[{stage:0,modules:[🙂,loss]}]", "unknown name, '🙂'"),
        ("[[embedding, \x1bc, loss]]", r"unknown name, '\x1bc'"),
        ("[[embedding, layers.0], [layers.2, loss]]", "'layers.2' on stage 1 where 'layers.1'"),
        ("[[embedding], [mtp.1, loss]]", "'mtp.1' on stage 1 where 'mtp.0' belongs"),
        ("[[layers.0], [loss]]", "'layers.0' on stage 0 where 'embedding' belongs"),
        ("[[embedding], [output]]", "'output' on stage 1 where 'norm' belongs"),
        ("[[embedding], [norm]]", "ends where 'lm_head' belongs"),
        ("[[embedding, layers.0], [layers.0, loss]]", "'layers.0' on stage 1 where 'layers.1'"),
        ("[[embedding, embed_tokens], [loss]]", "'embed_tokens' on stage 0 where 'norm'"),
        ("[[embedding, layers.1], [layers.0, loss]]", "'layers.1' on stage 0 where 'layers.0'"),
        ("[[embedding, mtp], [decoder, loss]]", "'mtp' on stage 0 where 'layers.0' belongs"),
        ("[[embedding], [lm_head, norm]]", "'lm_head' on stage 1 where 'norm' belongs"),
        ("[[embedding], [loss, output]]", "'output' on stage 1 after 'lm_head'"),
        ("[[embedding, norm], [lm_head]]", "'norm' before the last stage"),
        ("[[embedding, loss], []]", "'loss' before the last stage"),
        ("[[], [embedding, loss]]", "does not start with the embedding"),
        ("[embedding, loss]", "not a list of names"),
        ("[[embedding, [loss]]]", "not a list of names"),
        ("[[embedding loss]]", "well-formed list at 'loss]]'"),
        ("[[embedding, loss}]", "well-formed list at '}]'"),
        ("[[embedding,,loss]]", "well-formed list at ',loss]]'"),
        ("[[embedding: loss]]", "well-formed list at ': loss]]'"),
        ("[[embedding, loss]] # note", "well-formed list at '# note'"),
        ("[[embedding, loss]", "well-formed list at its end"),
        ("[{stage 0, modules: [embedding, loss]}]", "well-formed list at '0, modules"),
        ("[]", "not a list of stages"),
        ("{stage: 0, modules: [embedding, loss]}", "not a list of stages"),
        ("[{stage: 1, modules: [embedding, loss]}]", "no entry for stage 0"),
        ("[{stage: -1, modules: [embedding, loss]}]", "no entry for stage 0"),
        ("[{stage: 0, modules: []}, {stage: 0, modules: []}]", "no entry for stage 1"),
        ("[{stage: 0, modules: [], rank: 1}]", "not a 'stage' number and its 'modules'"),
        ("[{stage: [0], modules: []}]", "not a 'stage' number and its 'modules'"),
        ("[{stage: 0, modules: []}, [loss]]", "not a 'stage' number and its 'modules'"),
    ],
)
def test_a_refusal_of_a_list_names_the_fault_and_the_way_out(text, problem):
    fault, way_out = refusal(text).split("\n")
    assert problem in fault and way_out.endswith(".")


def test_counts_must_agree():
    assert marked(refusal("Ett|t*2L", num_layers=1)) == "Et«t»|t*2L"
    assert "4 decoder layers, but the model has 6" in refusal("Ett|t*2L", num_layers=6)
    assert marked(refusal("Et|mL", mtp_layers=0)) == "Et|«m»L"
    assert "model.mtp_layers" in refusal("Et|L", mtp_layers=1)
    assert "Add 1 decoder layer" in refusal(MODULES, num_layers=5)
    assert "Remove 1 decoder layer" in refusal(MODULES, num_layers=3)


def test_stages_must_divide_among_the_ranks():
    message = refusal("Et|(tt|)*7L", pp=2)
    assert "has 9 stages, which parallel.pp=2 does not divide" in message
    assert "set parallel.pp to 3 or 9" in message
    assert "Add 3 stages (" in refusal("EtL", pp=4)


@pytest.mark.parametrize("name", ["", "layers.0, layers.1", "layers[0]", "'", None, 3, "<"])
def test_an_odd_entry_of_a_list_is_not_split_or_dropped(name):
    problem = "unknown name" if isinstance(name, str) else "not a list of names"
    assert problem in refusal([["embedding", name, "loss"]])


def test_an_excerpt_is_short_and_safe_to_print():
    message = refusal("E" + "t" * 5000 + "\x1b[2J" + "t" * 5000 + "L")
    assert len(message) < 500
    assert "\x1b" not in message
    assert r"«\x1b»" in marked(message)
    message = refusal("Et|\r\ntx|\r\nL")
    assert "(line 2)" in message
    assert marked(message) == "t«x»|"


def aliased(levels):
    value = ["decoder"] * 50
    for _ in range(levels):
        value = [value] * 50
    return value


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("EtL".ljust(65_537), "65,536 characters"),
        ("E" + "(" * 17 + "t" + ")" * 17 + "L", "16 levels"),
        ("[" * 60_000, "16 levels"),
        ("Et|*4096L", "4,096 stages"),
        ([["embedding"], *[[]] * 4095, ["loss"]], "4,096 stages"),
        ("Et*99999L", "100,000 blocks"),
        ("Et*" + "9" * 9000 + "L", "100,000 blocks"),
        ("E" + "(" * 16 + "t" + ")*999" * 16 + "L", "100,000 blocks"),
        ([["embedding", *["decoder"] * 99_999, "loss"]], "100,000 blocks"),
        ([["decoder"] * 100_000] * 4000, "100,000 blocks"),
        (aliased(9), "not a list of names"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "list",
)
def test_limits(value, limit):
    assert limit in refusal(value)


@pytest.mark.system
def test_layouts_at_the_limits_are_read():
    assert parse_layout("EtL".ljust(65_536), 1).num_layers == 1
    assert parse_layout("E" + "(" * 16 + "t" + ")" * 16 + "L", 1).num_layers == 1
    assert len(parse_layout("Et|*4095L", 1).stages) == 4096
    assert parse_layout("Et*99998L", 1).num_layers == 99_998
    assert parse_layout([["embedding", *["decoder"] * 99_998, "norm", "lm_head"]], 1).num_layers
    assert parse_layout("Et" + "(t*99999)*0" * 5000 + "()*999999999L", 1).num_layers == 1


@given(
    st.lists(st.sampled_from([*"[]{},: '*&#?-<>", "stage", "modules", "0", "embedding", "loss"]))
)
def test_a_broken_list_raises_nothing_but_a_user_error(pieces):
    with contextlib.suppress(UserError):
        assert parse_layout("[" + "".join(pieces), 1).stages[0] == "E"


@given(st.integers(0, 90), st.integers(0, 3), st.integers(1, 40))
def test_even_layouts_are_even_and_survive_printing(layers, mtp, stages):
    layout = even_layout(layers, mtp, stages)
    counts = [stage.count("t") for stage in layout.stages]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] - counts[-1] <= 1
    assert layout.stages[-1].endswith("m" * mtp + "L")
    assert parse_layout(str(layout), stages, layers, mtp) == layout


@pytest.mark.parametrize("arguments", [(8, 0, 4097), (99_998, 1, 1), (10**12, 0, 2)])
def test_even_layouts_have_the_same_limits(arguments):
    with pytest.raises(UserError):
        even_layout(*arguments)


def test_printing_is_compact():
    assert str(parse_layout("Ettt|" + "tt|" * 29 + "m|L", 16)) == "Et*3|(tt|)*29m|L"
