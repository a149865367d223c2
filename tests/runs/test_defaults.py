import copy
import dataclasses
import pickle

from adacal_jax import Config
from adacal_jax.runs.defaults import resolve, training_settings


def test_a_short_fine_tuning_gets_a_higher_rate_unless_one_is_given(hub):
    def rate(examples, **changes):
        as_a_sweep_has_it = resolve(Config(pretrained="timm/resnet18.a1_in1k", method="ls", **changes))
        return training_settings(resolve(as_a_sweep_has_it), examples).optimizer.learning_rate

    assert [rate(examples) for examples in (50_000, 3200, 800, 40)] == [0.001, 0.001, 0.002, 0.003]
    assert rate(40, learning_rate=0.001) == rate(40, freeze=True) == 0.001


def test_a_copied_config_resolves_as_the_original_does():
    for config, rate in (
        (Config(optimizer="adamw"), 0.001),
        (Config(optimizer="adamw", learning_rate=0.1), 0.1),
    ):
        for copied in (
            copy.deepcopy(config),
            pickle.loads(pickle.dumps(config)),
            Config(**dataclasses.asdict(config)),
        ):
            assert resolve(dataclasses.replace(copied, dataset="table")).learning_rate == rate
