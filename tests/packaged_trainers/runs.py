"""Run a trainer's own command on a tiny Llama, on emulated GPUs, and read what it saved."""

import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import trainer_jobs
from command_support import contents, free_port
from support import CHECKOUT

STAND_INS = CHECKOUT / "tests" / "stand_ins"
RANKS, ACCUMULATION, STEPS = 2, 4, 3
BATCH = RANKS * ACCUMULATION  # all the data, so that the order in which a trainer deals it out does not matter
TOLERANCE = 1e-3  # an update is the difference of two fp32 weights
TRAINING_ARGUMENTS = {  # for the trainers that are built on Hugging Face's
    "output_dir": "out",
    "report_to": "none",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": ACCUMULATION,
    "max_steps": STEPS,
    "lr_scheduler_type": "constant",
}
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "USE_HF": 1}


def texts(seed):
    """Of unequal lengths, so that a mean of means would show."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 9, (BATCH,), generator=generator).tolist()
    return [trainer_jobs.as_text(torch.randint(3, trainer_jobs.WORDS, (n,), generator=generator)) for n in lengths]


def rows(**columns):
    return [dict(zip(columns, values)) for values in zip(*map(texts, columns.values()))]


class Run(NamedTuple):
    weights: dict
    output: str

    @property
    def verdict(self):
        return re.search(r"\[ds_gradfix\] check: (.*)", self.output)[1]


class Trainer:
    """A trainer's installation, and a user's folder with `model/` in it. Each command must save under `out/`."""

    def __init__(self, name, user):
        self.packages, self.user = Path(os.environ["DS_GRADFIX_TEST_TRAINERS"], f"trainer-{name}"), user
        self.stand_ins = STAND_INS / "emulated_cuda" / "site_hook", STAND_INS / f"for_{name}"
        model, tokenizer = trainer_jobs.llama(), trainer_jobs.tokenizer()
        for part in (model, tokenizer):
            part.save_pretrained(user.work / "model")
        self.start = model.state_dict()

    def write_json(self, name, value):
        return self.user.write(name, json.dumps(value))

    def variables(self, ranks):
        return {
            **OFFLINE,
            "PYTHONPATH": os.pathsep.join(map(str, [*self.stand_ins, self.packages, CHECKOUT])),
            "PATH": os.pathsep.join([str(self.packages / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONDONTWRITEBYTECODE": "",
            "DS_ACCELERATOR": "cuda",
            "EMULATED_CUDA_GPUS": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),  # the built emulator
            "HF_HOME": self.user.home / "huggingface",
        }

    def run(self, command, ranks=RANKS, **variables):
        """Any earlier run's output is moved aside, so that this one neither resumes from it nor is read for it."""
        out = self.user.work / "out"
        if out.exists():
            out.rename(out.with_name(f"earlier-{len(list(self.user.work.iterdir()))}"))
        done = self.user.run(*command, **self.variables(ranks), **variables)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        saved = min(out.rglob("*model.safetensors"), key=lambda path: len(path.parts))
        return Run(safetensors.torch.load_file(saved), done.stdout + done.stderr)

    def check(self, command, only, **variables):
        """That run's part of the report. The user's folder, with the last run's output in it, must stay as it was."""
        before = contents(self.user.work)
        done = self.user.check("--json", f"--only={only}", "--", *command, **self.variables(RANKS), **variables)
        assert (contents(self.user.work) == before, self.user.processes()) == (True, [])
        return json.loads(done.stdout)["runs"][only]

    def error_of(self, run, reference):
        """How far its update is from the reference's, as a share of that."""
        got, wanted = (
            torch.cat([(each.weights[name] - first).flatten() for name, first in self.start.items()])
            for each in (run, reference)
        )
        return float((got - wanted).norm() / wanted.norm())

    def assert_mended(self, command, one_rank, patch, **variables):
        """Stock's update is wrong and the check says so. With the plugin it is that of one rank without DeepSpeed."""
        reference = self.run(one_rank, ranks=1)
        assert self.error_of(self.run(command, **variables), reference) > 0.2
        patched = self.run(command, DS_GRADFIX=1, **variables)
        assert self.error_of(patched, reference) < TOLERANCE
        assert patched.verdict.startswith("match") and "the loss is a mean over all tokens" in patched.verdict
        assert f"[ds_gradfix] {patch}" in patched.output
        report = self.check(command, "stock", **variables)
        assert report["verdict"] == "mismatch", report

    def assert_unchanged(self, command, **variables):
        stock, patched = self.run(command, **variables), self.run(command, DS_GRADFIX=1, **variables)
        torch.testing.assert_close(patched.weights, stock.weights, rtol=0, atol=0)
        untrained = [name for name, got in stock.weights.items() if _is_untrained(got, self.start.get(name))]
        assert stock.weights and not untrained
        assert patched.verdict.startswith("match"), patched.verdict
        report = self.check(command, "patched", **variables)
        assert (report["verdict"], report["patches_changed_results"]) == ("match", []), report


def _is_untrained(weight, first):
    """An adapter has no first value here, but half of them start at zero."""
    return not weight.any() if first is None else torch.equal(weight, first.to(weight.dtype))
