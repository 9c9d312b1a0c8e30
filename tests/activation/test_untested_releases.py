"""A release outside the tested range says so, and an older one gets only the patches that were asked for."""

import sys

import pytest
import toy_framework
from support import require, state_of
from toy_framework import TOY, patch, registry_of, states, times_ten

import ds_gradfix
from ds_gradfix import State
from ds_gradfix.activation.announce import Announcer
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry.releases import installed_version, may_hold
from ds_gradfix.verify.trial import STOCK, on_ranks


def start_up_lines(registry, toy, caplog):
    Announcer(registry).follow_selection()
    toy.Engine.static()
    return caplog.messages


def test_an_older_release_gets_only_what_is_enabled(toy, caplog, monkeypatch):
    monkeypatch.setattr(toy_framework, "TOY", TOY._replace(oldest_tested="1.6"))
    registry = registry_of(patch(), times_ten(), enable=frozenset({"times-ten"}))
    assert (states(registry), toy.scale(1)) == ([State.UNRECOGNISED, State.APPLIED], 20)
    (line,) = start_up_lines(registry, toy, caplog)
    assert "1 of 2 patches for toy 1.5, which is untested (the oldest that has been tested is 1.6)" in line


def test_a_newer_release_gets_what_is_recognised(toy, caplog):
    toy.__version__ = "2.1"
    (line,) = start_up_lines(registry_of(patch()), toy, caplog)
    assert "1 of 1 patches for toy 2.1, which is untested (the newest that has been tested is 2.0)" in line


def test_no_patch_touches_deepspeed_under_an_older_number():
    def work(device):
        sys.modules["deepspeed"].__version__ = "0.13.5"
        ds_gradfix.apply()
        return {row.state for row in ds_gradfix.status() if row.framework == DEEPSPEED.name}

    require(DEEPSPEED)
    (found,) = on_ranks(DEEPSPEED, work, 1, STOCK)
    assert State.UNRECOGNISED in found and State.APPLIED not in found


def test_every_probe_knows_the_code_of_a_tested_release():
    require(DEEPSPEED)
    version = installed_version(DEEPSPEED)
    if not may_hold(f">={DEEPSPEED.oldest_tested},<={DEEPSPEED.newest_tested}", version):
        pytest.skip(f"{version} is untested")
    assert [row for row in ds_gradfix.status() if row.state in (State.UNRECOGNISED, State.CONFLICT)] == []
    assert (state_of("pipeline-fp16-clip").state is State.NOT_NEEDED) == may_hold(">=0.20.4", version)
