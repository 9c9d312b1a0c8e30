"""`ds-gradfix check` on scripts that train, in new interpreters: its verdict, and that it leaves no trace."""

import json
import sys

import pytest
from command_support import ONE_RANK, SCRIPTS, TRAIN, write_training
from jobs.strategies import release_is
from support import needs_deepspeed

from ds_gradfix.verify.fixture import is_installed

pytestmark = [pytest.mark.slow, needs_deepspeed]
OLD_FILES = ("metrics.json", "scripted.pt", "weights.f32", "best/model.onnx", "step-1/model.pt", "step-2/model.pt")
SAVES = """
(out / "metrics.json").write_text("{}")
torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), "out/scripted.pt")
numpy.ones(2).tofile("out/weights.f32")
engine.save_checkpoint(str(out), f"checkpoint-{step}")
(out / f"checkpoint-{step}" / "processor_config.json").write_text("{}")
torch.load(out / f"checkpoint-{step}" / "mp_rank_00_model_states.pt", weights_only=False)
"""
WRONG_FUNCTION = """
class Tripled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 3 * x)
    backward = staticmethod(lambda ctx, gradient: gradient)
net.register_forward_hook(lambda module, inputs, output: Tripled.apply(output))
"""
PREPARES = """
if (out / "started").exists(): sys.exit()
(out / "started").touch()
shutil.rmtree(out / "best")
subprocess.run(["rm", "-r", "out/step-1"], check=True)
numpy.save("out/document_index.npy", numpy.arange(9))
"""


def test_a_script_is_wrong_on_stock_and_right_with_the_patches(user):
    user.write("model.pt")
    before = user.files()
    done = user.check("--steps", "2", "--timeout", "200", "--", SCRIPTS / "drops_a_batch.py", **ONE_RANK)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "patched  match: 2 parameters in steps 1 to 2" in done.stdout
    assert "weight of a micro-batch's loss: 1" in done.stdout
    if release_is(">=0.20.2"):  # some earlier releases lose the first pass anyway
        assert "patches that acted: zero-cleared-gradients" in done.stdout
        assert "all 2 parameters got 2 times their gradient" in done.stdout
        assert "trains on wrong gradients. With them its gradients are those of its loss, which was not" in done.stdout
    assert done.stderr.count("2 of 2 steps checked") == 2
    assert (user.files(), list(user.tmp.iterdir()), user.processes()) == (before, [], [])


def test_a_mismatch_exits_with_1_and_json_has_the_findings(user):
    script = SCRIPTS / "drops_a_batch.py"
    done = user.check("--only=stock", "--steps=1", "--json", "--timeout=200", "--", script, DS_GRADFIX=1, **ONE_RANK)
    result = json.loads(done.stdout)
    run = result["runs"]["stock"]
    assert (done.returncode, result["ok"]) == ((1, False) if result["verdict"] == "mismatch" else (0, True))
    assert (run["skipped_saves"], run["output"], run["log"]) == ([], [], None)
    if release_is(">=0.20.2"):
        findings = run["checks"][0]["findings"]
        assert [(each["parameter"], round(each["ratio"], 3)) for each in findings] == [("weight", 2), ("bias", 2)]


def test_a_job_that_writes_removes_and_reads_back_is_checked_twice_and_leaves_no_trace(anyone):
    for name in OLD_FILES:
        anyone.write(f"out/{name}")
    write_training(anyone, PREPARES, SAVES)
    before = anyone.files()
    line = f"set -e; rm -r out/step-2; env >> .deepspeed_env; {TRAIN}; touch done"
    done = anyone.check("--json", "--", "sh", "-c", line, **ONE_RANK)
    assert [run["verdict"] for run in json.loads(done.stdout)["runs"].values()] == ["match"] * 2, done.stdout
    assert anyone.files() == before


def test_a_launch_script_may_replace_the_environment(anyone):
    write_training(anyone, each_step='torch.save(1, "model.pt")')
    variables = " ".join(f"{name}={value}" for name, value in ONE_RANK.items())
    run = anyone.check_shell(f'env -i PATH="$PATH" HOME="$HOME" USER="$USER" {variables} PYTHONPATH=. {TRAIN}')
    assert (run["verdict"], run["checks"][0]["steps"]) == ("match", [1, 2, 3]), run
    assert not (anyone.work / "model.pt").exists()


@pytest.mark.skipif(not is_installed("megatron.core"), reason="megatron-core is not installed")
def test_a_new_megatron_job_may_write_its_dataset_index(anyone):
    run = anyone.check_shell(f"{sys.executable} {SCRIPTS / 'megatron_loop.py'}", **ONE_RANK)
    assert (run["verdict"], run["checks"][0]["steps"]) == ("match", [1, 2, 3]), run
    assert not list(anyone.work.iterdir())


def test_in_place_it_runs_once_for_real_and_no_later_job_is_a_trial(user_without_view):
    user = user_without_view
    saves_at_the_end = "signal.signal(signal.SIGTERM, lambda *_: open('signalled', 'w'))"
    write_training(user, saves_at_the_end, 'torch.save(1, f"step-{step}.pt")')
    line = f"export -p >> saved; {TRAIN}; touch next-line"
    done = user.check("--in-place", "--json", "--", "sh", "-c", line, WANDB_MODE="online", **ONE_RANK)
    assert {name: run["verdict"] for name, run in json.loads(done.stdout)["runs"].items()} == {"patched": "match"}
    assert {path.name for path in user.work.iterdir()} == {"train.py", "saved", "step-1.pt", "step-2.pt"}
    assert "WANDB_MODE='online'" in (user.work / "saved").read_text()

    write_training(user, each_step='assert "ds_gradfix" not in sys.modules')
    assert "trained to the end" in user.run("sh", "-c", f". ./saved; {TRAIN}").stdout


@pytest.mark.parametrize("value", ["1:3:1700000000.0:2f746d702f782e6c6f67", "in-place-2f6e6f7768657265"])
def test_a_variable_that_a_launcher_has_saved_means_nothing(user_without_view, value):
    code = "import _ds_gradfix_boot as boot; boot.start(); print(boot.overrides)"
    assert user_without_view.run(sys.executable, "-c", code, PYTHON_DS_GRADFIX_TRIAL=value).stdout == "{}\n"


def test_what_an_in_place_launcher_saves_does_not_turn_the_patches_off(user_without_view):
    """`accelerate launch` writes its own environment to .deepspeed_env."""
    code = "import os; print(*(name for name in os.environ if name.startswith('DS_GRADFIX')), 'listed')"
    done = user_without_view.check("--in-place", "--only=stock", "--json", "--", sys.executable, "-c", code)
    assert json.loads(done.stdout)["runs"]["stock"]["output"] == ["listed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "needs a command"),
        (("--steps", "0", "--", "true"), "--steps must be positive"),
        (("--", "missing.py"), "cannot run 'missing.py'"),
        (("--", "no-such-launcher"), "cannot run 'no-such-launcher'"),
        (("--in-place", "--", "no-such-launcher"), "cannot run 'no-such-launcher'"),
    ],
)
def test_bad_input_exits_with_2(user, arguments, message):
    done = user.check(*arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [*user.work.iterdir(), *user.tmp.iterdir()] == []


def test_deep_names_a_wrong_function(user):
    write_training(user, WRONG_FUNCTION)
    done = user.check("--deep", "--only=patched", "--steps=1", "--json", "--", "train.py", **ONE_RANK)
    (check,) = json.loads(done.stdout)["runs"]["patched"]["checks"]
    assert (done.returncode, check["deep"]["covered"]) == (1, 2), done.stdout + done.stderr
    assert [(each["parameter"], each["of"]) for each in check["findings"]] == [("Tripled", "custom-backward")]


def test_a_fault_in_the_loop_exits_with_1_unless_it_is_accepted(user):
    accumulates = "engine._config.gradient_accumulation_steps, backward = 2, engine.backward"
    write_training(user, f"{accumulates}\nengine.backward = lambda loss: backward(loss / 2)")
    refused, accepted = (
        user.check("--only=patched", *more, "--", "train.py", **ONE_RANK) for more in ([], ["--accept=loss-factor"])
    )
    assert (refused.returncode, accepted.returncode) == (1, 0), refused.stdout + accepted.stdout
    assert "loss-factor" in refused.stdout
