"""`ds-gradfix doctor`, on made-up installations and on configs as people save them."""

import json

import pytest

from ds_gradfix.activation import REGISTRY
from ds_gradfix.activation.facts import facts_of
from ds_gradfix.activation.megatron_facts import facts_of_arguments
from ds_gradfix.cli import diagnosis, main
from ds_gradfix.cli.unpatched import UNPATCHED

FP16 = '{"fp16": {"enabled": true}, "gradient_accumulation_steps": 4}'


@pytest.fixture
def diagnose(tmp_path, monkeypatch, capsys):
    def run(content, version="0.20.3", name="config.json"):
        monkeypatch.setattr(diagnosis, "installed_version", lambda f: version if f.name == "deepspeed" else None)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["doctor", "--json", str(path)])
        output = capsys.readouterr()
        return code, output.err if code == 2 else {fault["patch"]: fault for fault in json.loads(output.out)["faults"]}

    return run


def test_fp16_without_zero_names_the_loss_scale(diagnose):
    code, faults = diagnose(FP16)
    assert code == 1
    assert faults["engine-fp16-loss-scale"]["certain"]
    assert "loss scale" in faults["engine-fp16-loss-scale"]["effect"]
    silent = [fault["silent"] for fault in faults.values()]
    assert silent == sorted(silent, reverse=True)


def test_the_release_and_the_config_narrow_the_list(diagnose):
    assert diagnose(FP16, "0.16.7")[1]["pipeline-gas-average"]["fixed_in"] == "0.18.3"
    assert "engine-fp16-loss-scale" not in diagnose(FP16, "0.16.7")[1]
    assert "pipeline-gas-average" not in diagnose("{}", "0.16.7")[1]
    assert "pipeline-boundary" not in diagnose('{"zero_optimization": {"stage": 3}}')[1]
    assert "pipeline-clip-norm" in diagnose("{}", "0.19.3")[1]
    assert "pipeline-clip-norm" not in diagnose("{}", "0.19.2")[1]
    assert diagnose(FP16, None) == (0, {})


def test_auto_leaves_a_fault_possible(diagnose):
    _, faults = diagnose('{"fp16": {"enabled": "auto"}, "zero_optimization": {"stage": "auto"}}')
    assert not faults["engine-fp16-loss-scale"]["certain"]


def test_the_rarer_settings_are_read_and_never_rejected():
    config = {
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
        "optimizer": {"type": "Muon"},
        "zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8, "stage3_use_all_reduce_for_fetch_params": True},
        "tensor_parallel": {"autotp_size": "auto"},
        "sparse_gradients": [],
    }
    facts = facts_of(config, "0.20.3")
    assert (facts["autocast"], facts["optimizer"], facts["autotp"]) == ({"bf16"}, {"muon"}, {True, False})
    assert facts["hpz"] == facts["overlap_comm"] == facts["fetch_by_all_reduce"] == {True}
    assert "sparse_gradients" not in facts


def test_faults_name_only_facts_that_exist():
    """A misspelt one would count as unknown, and its fault would be listed for every job."""
    known = {*facts_of({}, "0.20.3"), *facts_of_arguments([])}
    faults = [*(patch for _, patch in REGISTRY.all_patches()), *UNPATCHED]
    assert {name for fault in faults for needs in fault.configs for name in needs} <= known


def test_a_disabled_patch_is_pointed_out(diagnose):
    _, faults = diagnose('{"gradfix": {"disable": ["pipeline-boundary"]}}')
    assert faults["pipeline-boundary"]["patch_is_off"]
    assert not faults["pipeline-checkpoint"]["patch_is_off"]


COMMENTED = (
    '// mine\r\n{"fp16": {"enabled": true,}, /* [ */ "url": "a//b",\r\n# x\r\n"gradient_accumulation_steps": 4,}'
)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + FP16.encode(),
        FP16.encode("utf-16"),
        b"# caf\xe9\n" + FP16.encode(),
        COMMENTED,
        COMMENTED.replace("\r\n", "\r"),
        "fp16: {\n  enabled: true\n}\ngradient_accumulation_steps: 4\n",
        '{"fp16": {"enabled": "true"}, "gradient_accumulation_steps": "4", "zero_optimization": null}',
    ],
)
def test_ways_to_save_one_config(diagnose, content):
    assert diagnose(content) == diagnose(FP16)


def test_accelerate_files(diagnose, tmp_path):
    pytest.importorskip("yaml")
    (tmp_path / "named.json").write_text(FP16)
    assert diagnose("deepspeed_config:\r\n  deepspeed_config_file: named.json\r\n", name="a.yaml") == diagnose(FP16)
    inline = "mixed_precision: fp16\ndeepspeed_config: {zero_stage: 0, gradient_accumulation_steps: 4}"
    assert diagnose(inline, name="a.yml")[1]["engine-fp16-loss-scale"]["certain"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", '{\n  "fp16": {"enabled": true\n', "c.json, line "),
        ("c.json", '{"a": 1, /* never closed', "c.json, line 1"),
        ("c.json", "{a: '''never closed", "c.json, line 1"),
        ("c.json", "", "empty"),
        ("c.json", "[1]", "is an object, not a list"),
        ("c.json", b"PK\x03\x04\0\0", "not a text file"),
        ("c.json", '{"a": 1, "a": 2}', "'a' stands twice"),
        ("c.json", '{"a":' * 100_000, "nested too deeply"),
        ("c.json", " " * (2 << 20), "too large"),
        ("c.json", '{"fp16": true}', "fp16 must be an object"),
        ("c.json", '{"zero_optimization": {"stage": 7}}', "zero_optimization.stage must be 0, 1, 2, 3"),
        ("c.json", '{"gradient_clipping": [1]}', "gradient_clipping must be a number"),
        ("c.json", '{"gradfix": {"disable": ["nope"]}}', "unknown patch id 'nope'"),
        ("a.yaml", "a: [1\nb: 2", "a.yaml, line 2"),
        ("a.yaml", "- " * 5000, "nested too deeply"),
        ("a.yaml", "distributed_type: FSDP", "no deepspeed_config"),
        ("a.yaml", "deepspeed_config: {deepspeed_config_file: gone.json}", "gone.json, does not exist"),
        ("a.yaml", "deepspeed_config: {deepspeed_config_file: ~nobody-here/c.json}", "c.json, does not exist"),
        ("a.yaml", "deepspeed_config: {deepspeed_config_file: " + "a" * 5000 + "}", "does not exist"),
        ("a.yaml", 'deepspeed_config: {deepspeed_config_file: "a\\0b"}', "does not exist"),
        ("a.yaml", "deepspeed_config: {deepspeed_config_file: 2025-01-01}", "must be a path, not a date"),
        ("a.yaml", "deepspeed_config: {zero_stage: 2025-01-01}", "not a date"),
        ("a.yaml", "made: 2025-13-45", "a date, number or tagged value is not valid"),
        ("a.yaml", "made: !!timestamp today", "a date, number or tagged value is not valid"),
        ("a.yaml", "debug: !!bool perhaps", "a date, number or tagged value is not valid"),
        ("a.yaml", "gradfix: true\ndeepspeed_config: {zero_stage: 2}", "belongs under deepspeed_config"),
        ("a.yaml", "deepspeed_config: {grad_fix: true}", "did you mean 'gradfix'"),
    ],
    ids=lambda case: str(case)[:24],
)
def test_bad_input_exits_2_with_the_place_and_the_cause(diagnose, name, content, message):
    pytest.importorskip("yaml")
    code, error = diagnose(content, name=name)
    assert (code, message in error) == (2, True), error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor", "missing.json"], "missing.json: No such file"),
        (["doctor", "."], "Is a directory"),
        (["doctor", "a.json", "b.json"], "takes one config"),
        (["doctor", "--", "absent.py", "--bf16"], "absent.py: no such script"),
        (["verify", "pipeline-boundry"], "did you mean 'pipeline-boundary'"),
        (["run"], "needs a command"),
        (["run", "no-such-program"], "cannot run 'no-such-program'"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
