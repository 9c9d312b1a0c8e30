"""The check's options, and how it words what it finds."""

import pytest

from ds_gradfix import SettingsError
from ds_gradfix.checking import options, words
from ds_gradfix.checking.options import CheckOptions
from ds_gradfix.checking.report import LossWeight, Mismatch, Report

NAMES = [f"model.layers.{layer}.{kind}" for layer in range(8) for kind in ("weight", "bias")]


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ("", None),
        ("off", options.OFF),
        ("raise=0,accept=loop-count", CheckOptions(raises=False, accept=("loop-count",))),
        ("1", CheckOptions()),
        ("5", CheckOptions(steps=5)),
        ("steps=1, every=500,raise", CheckOptions(1, 500, True)),
    ],
)
def test_the_variable(monkeypatch, value, wanted):
    monkeypatch.delenv("DS_GRADFIX_STRICT", raising=False)
    monkeypatch.setenv("DS_GRADFIX_CHECK", value)
    assert options.from_environment() == wanted


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"step": 3}, "unknown key 'step'"),
        ({"steps": 0}, "positive integer"),
        ({"every": True}, "positive integer"),
        ({"raise": "yes"}, "true or false"),
        ({"accept": ["all"]}, "a list out of 'mean-of-means'"),
        ({"accept": "loop-count"}, "a list out of"),
        (3, "true, false or an object"),
    ],
)
def test_a_bad_config(value, message):
    with pytest.raises(SettingsError, match=message):
        options.from_config(value, "'check'")


@pytest.mark.parametrize(
    ("spoiled", "ratio", "error", "line"),
    [
        (NAMES, 0.25, 0.75, "all 16 parameters got 0.25 of their gradient"),
        (NAMES[:12], 0.0, 1.0, "layers 0 to 5 got none"),
        (NAMES[:1], 4.0, 3.0, "model.layers.0.weight got 4 times its gradient"),
        (NAMES[:1], 1.0, 0.3, "model.layers.0.weight got a gradient that is off by 30%"),
    ],
)
def test_the_shape_of_an_error(spoiled, ratio, error, line):
    findings = [Mismatch(name, 1, ratio, error, "a cause") for name in spoiled]
    report = Report(steps=[1], parameters=[(name, None) for name in NAMES], findings=findings)
    assert words.lines(report) == ["MISMATCH in step 1", line, "  likely cause: a cause"]


def test_the_weights_of_the_losses():
    assert words.loss_weights([LossWeight(0.25, 0.25)] * 4) == "0.25 for each of 4"
    assert words.loss_weights([LossWeight(1, 0.5)] * 2) == "1 for each of 2 (asked for: 0.5 for each of 2)"


def test_long_names_leave_the_line_short():
    names = [f"base_model.model.model.layers.{n}.self_attn.q_proj.lora_A.default.weight" for n in range(20)]
    findings = [Mismatch(name, 1, 0.5, 0.5, "a cause") for name in names]
    others = [name.replace("q_proj", "v_proj") for name in names]
    report = Report(steps=[1], parameters=[(name, None) for name in names + others], findings=findings)
    assert words.lines(report)[1] == f"{names[0]} and 19 more got 0.5 of their gradient"
