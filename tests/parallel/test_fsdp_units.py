import pytest

from conf.schema import FsdpConfig
from parallel.fsdp_units import choose_units
from support.errors import UserError
from tests.one_process import tiny

SHAPE = tiny(num_layers=2, mtp_layers=1)  # a layer has 768 in attention and 1,056 in its MLP


@pytest.mark.parametrize(
    ("config", "units"),
    [
        (FsdpConfig(), "embedding layers.0 layers.1 mtp.0 norm lm_head"),
        (FsdpConfig(["layers.*"]), "layers.0 layers.1"),
        (FsdpConfig(["layers.1", "layers.*.mlp"]), "layers.0.mlp layers.1"),
        (
            FsdpConfig(min_params=1000),
            "embedding layers.0.mlp layers.1.mlp mtp.0.embedding mtp.0.layer.mlp mtp.0 lm_head",
        ),
        (FsdpConfig(["mtp.0"], min_params=1700), "layers.0 layers.1 mtp.0"),
    ],
)
def test_units_by_name_and_size(config, units):
    assert choose_units(SHAPE, config) == set(units.split())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FsdpConfig(["layers.*", "layers.2"]), "'layers.2', which matches no module"),
        (FsdpConfig(min_params=10**6), "more than any block has"),
    ],
)
def test_a_setting_that_picks_nothing_is_refused(config, words):
    with pytest.raises(UserError, match=words):
        choose_units(SHAPE, config)
