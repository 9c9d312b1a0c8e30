"""The emulator sees each planted fault, and nothing in its correct twin."""

import copy
import io
import threading

import pytest
import torch
from stand_ins.emulated_cuda import events, take_findings

from emulated.ranks import run_emulated_ranks


def alone(work):
    """In a child, since a process whose autograd thread has started cannot fork ranks any more."""
    return run_emulated_ranks(lambda device: work(), 1)[0]


def ones():
    return torch.ones(4, device="cuda")


def side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def write_before_the_producer(correct):
    tensor = ones()
    with torch.cuda.stream(side_stream() if correct else torch.cuda.Stream()):
        tensor.add_(1)
    return tensor


def read_before_the_producer(correct):
    with torch.cuda.stream(side := side_stream()):
        early, event = ones(), side.record_event()
        late = ones()
    event.wait()
    return (early if correct else late) * 2, early, late


def overlapping_slices(correct):
    tensor, side = ones(), side_stream()
    tensor[:2].zero_()
    with torch.cuda.stream(side):
        tensor[2 if correct else 1 :].zero_()
    return tensor


def freed_while_in_use(correct):
    tensor = ones()
    with torch.cuda.stream(side := side_stream()):
        total = tensor.sum()
    if correct:
        tensor.record_stream(side)
    del tensor
    return total, ones()


def freed_and_then_waited_for(correct):
    tensor = ones()
    with torch.cuda.stream(side := side_stream()):
        total = tensor.sum()
    del tensor
    if correct:
        torch.cuda.current_stream().wait_stream(side)
    return total, ones()


def gradient_from_another_stream(correct):
    """Autograd runs each backward kernel on the stream of its forward, and orders only its own work."""
    early, late, seen = ones().requires_grad_(), ones().requires_grad_(), []
    main, side = torch.cuda.current_stream(), side_stream()
    total = early.sum()
    with torch.cuda.stream(side):
        other = (late * 2).sum()
    main.wait_stream(side)

    def read_both(parameter):
        if correct:
            main.wait_stream(side)
        seen.append(late.grad + parameter.grad)

    early.register_post_accumulate_grad_hook(read_both)
    (total + other).backward()
    return early, late, seen


def pinned_source_changed(correct):
    pinned = torch.ones(4).pin_memory()
    tensor = pinned.to("cuda", non_blocking=True)
    if correct:
        torch.cuda.synchronize()
    pinned.zero_()
    return tensor


def pinned_between_streams(correct):
    pinned = torch.zeros(4).pin_memory()
    pinned.copy_(ones(), non_blocking=True)
    with torch.cuda.stream(side_stream() if correct else torch.cuda.Stream()):
        return pinned.to("cuda", non_blocking=True)


def wait_during_capture(correct):
    tensor = ones()
    with events.capturing():
        assert torch.cuda.is_current_stream_capturing()
        return tensor.sum() if correct else tensor.sum().item()


PLANTED = {
    write_before_the_producer: "race",
    read_before_the_producer: "race",
    overlapping_slices: "race",
    freed_while_in_use: "reuse",
    freed_and_then_waited_for: "reuse",
    gradient_from_another_stream: "race",
    pinned_source_changed: "host write",
    pinned_between_streams: "race",
    wait_during_capture: "capture",
}


@pytest.mark.parametrize("program", PLANTED, ids=lambda program: program.__name__)
def test_a_planted_fault_is_seen_and_its_twin_is_clean(program):
    def races(correct):
        program(correct)
        torch.cuda.synchronize()
        return list(take_findings().races)

    faulty, twin = alone(lambda: (races(False), races(True)))
    assert {finding.kind for finding in faulty} == {PLANTED[program]}
    assert all("test_device.py:" in str(finding) for finding in faulty)
    assert twin == []


def test_host_waits_are_counted():
    tensor, pinned = ones(), torch.ones(4).pin_memory()
    waiting = [
        lambda: tensor[0].item(),
        lambda: bool(tensor.any()),
        lambda: tensor[tensor > 0],
        lambda: torch.tensor([1.0], device="cuda"),
        tensor.tolist,
        tensor.cpu,
        tensor.nonzero,
        torch.cuda.synchronize,
        torch.cuda.current_stream().synchronize,
        torch.cuda.Event().synchronize,
    ]
    not_waiting = [tensor.sum, side_stream, lambda: pinned.to("cuda", non_blocking=True), torch.cuda.Event().query]

    def waits_in(action):
        take_findings()
        action()
        return sum(take_findings().host_waits.values())

    assert [waits_in(action) for action in waiting + not_waiting] == [1] * len(waiting) + [0] * len(not_waiting)


def test_a_copy_to_pinned_memory_lands_only_when_the_host_has_waited():
    pinned = torch.zeros(4).pin_memory()
    pinned.copy_(ones(), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert (pinned.tolist(), event.query()) == ([0] * 4, False)
    event.synchronize()
    assert (pinned.tolist(), event.query()) == ([1] * 4, True)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_device_mix_up_raises(other):
    with pytest.raises(RuntimeError, match="on the same device"):
        ones() + torch.ones(4, device=other)
    assert (ones() + torch.tensor(1)).tolist() == [2] * 4  # as on a GPU, a CPU scalar is allowed


def test_tensors_can_be_copied_and_loaded_onto_the_device():
    file = io.BytesIO()
    torch.save(ones(), file)
    file.seek(0)
    for tensor in (copy.deepcopy(ones()), torch.load(file)):
        assert (tensor.is_cuda, tensor.tolist()) == (True, [1] * 4)


def test_memory_that_nothing_has_written_is_nan():
    assert torch.empty(2, device="cuda").isnan().all()


def test_a_model_trains_on_autograds_own_thread_with_the_cpus_numbers():
    def work():
        plain, threads, file = torch.nn.Linear(4, 2), [], io.BytesIO()
        model = copy.deepcopy(plain).cuda()
        model.weight.register_hook(lambda gradient: threads.append(threading.current_thread()))
        model(ones()).tanh().sum().backward()
        plain(torch.ones(4)).tanh().sum().backward()
        torch.save(model.weight.grad, file)
        file.seek(0)
        assert model.weight.grad.is_cuda
        assert threads[0] is not threading.main_thread()
        torch.testing.assert_close(torch.load(file, map_location="cpu"), plain.weight.grad)

    alone(work)
