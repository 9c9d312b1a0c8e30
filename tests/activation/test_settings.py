"""What users may write in the config flag, the environment and `apply`."""

import pytest

import ds_gradfix
from _ds_gradfix_boot.config_watch import flag_in
from ds_gradfix import SettingsError, State
from ds_gradfix.activation import REGISTRY, follow_flag


@pytest.fixture(autouse=True)
def restore_defaults(monkeypatch):
    yield
    monkeypatch.undo()
    ds_gradfix.apply()


def everything():
    return {patch.id for _, patch in REGISTRY.all_patches() if patch.default}


def disabled():
    return {row.id for row in ds_gradfix.status() if row.state is State.DISABLED} & everything()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradfix": {"disabel": []}}, "unknown key 'disabel'.*did you mean 'disable'"),
        ({"gradfix": {"disable": ["pipeline-boundry"]}}, "'pipeline-boundry'.*did you mean 'pipeline-boundary'"),
        ({"gradfix": {"enable": "pipeline-boundary"}}, "'enable'.*must be a list of patch ids, not the str"),
        ({"gradfix": {"disable": [1]}}, "must be a list of patch ids"),
        ({"gradfix": {"strict": "yes"}}, "'strict'.*must be true or false"),
        ({"gradfix": "true"}, "must be true, false or an object, not the str 'true'"),
        ({"gradfix": 1}, "not the int 1"),
        ({"gradfix": None}, "not the NoneType"),
        ({"gradfix": {"enable": ["pipeline-boundary"], "disable": ["pipeline-boundary"]}}, "under both"),
        *(({key: True}, f"unknown key '{key}'.*did you mean 'gradfix'") for key in ("grad_fix", "GradFix", "gradfx")),
        ({"ds_gradfix": True}, "did you mean 'gradfix'"),
    ],
)
def test_a_bad_flag_is_named_and_changes_nothing(config, message):
    before = ds_gradfix.status()
    with pytest.raises(SettingsError, match=message):
        follow_flag(flag_in(config))
    assert ds_gradfix.status() == before


@pytest.mark.parametrize("off", [False, {"enabled": False}])
def test_the_flag_turns_patches_off_and_on(off):
    follow_flag(flag_in({"gradfix": off}))
    assert disabled() == everything()
    follow_flag(flag_in({"gradient_clipping": 1, "gradient_predivide_factor": 1}))
    assert disabled() == everything()
    follow_flag(flag_in({"gradfix": {"disable": ["pipeline-clip-norm"]}}))
    assert disabled() == {"pipeline-clip-norm"}


def test_zero_in_the_environment_overrides_everything(monkeypatch):
    monkeypatch.setenv("DS_GRADFIX", "0")
    ds_gradfix.apply(enable=["pipeline-boundary"])
    follow_flag(flag_in({"gradfix": True}))
    assert disabled() == everything()


def test_the_environment_adds_to_what_is_disabled(monkeypatch):
    monkeypatch.setenv("DS_GRADFIX_DISABLE", " pipeline-clip-norm, pipeline-checkpoint,")
    ds_gradfix.apply(disable=["pipeline-boundary"])
    assert disabled() == {"pipeline-clip-norm", "pipeline-checkpoint", "pipeline-boundary"}


def test_the_environment_enables_whatever_the_config_says(monkeypatch):
    monkeypatch.setenv("DS_GRADFIX_ENABLE", " pipeline-clip-norm, pipeline-checkpoint,")
    follow_flag(
        flag_in({"gradfix": {"enable": ["pipeline-timers"], "disable": ["pipeline-clip-norm", "pipeline-boundary"]}})
    )
    assert REGISTRY.selection.enable == {"pipeline-clip-norm", "pipeline-checkpoint", "pipeline-timers"}
    assert REGISTRY.selection.disable == {"pipeline-boundary"}


def test_an_id_in_both_variables_is_named(monkeypatch):
    monkeypatch.setenv("DS_GRADFIX_ENABLE", "pipeline-timers")
    monkeypatch.setenv("DS_GRADFIX_DISABLE", "pipeline-timers")
    with pytest.raises(SettingsError, match="'pipeline-timers' is in both DS_GRADFIX_ENABLE and DS_GRADFIX_DISABLE"):
        ds_gradfix.apply()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DS_GRADFIX", "ture", "must be 1 or 0"),
        ("DS_GRADFIX_ENABLE", "ranks", "'ranks' in DS_GRADFIX_ENABLE"),
        ("DS_GRADFIX_DISABLE", "boundary", "unknown patch id 'boundary'"),
    ],
)
def test_bad_variables(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=message):
        ds_gradfix.apply()
