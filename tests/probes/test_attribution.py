"""The replay that both probes share, and the CUDA probe's reading of the allocator."""

from types import SimpleNamespace

import pytest

from memtwin.errors import ProbeError
from memtwin.probes.attribution import Event, History, Mark
from memtwin.profile import Place


def history_of(script):
    """Words such as `>mlp` and `<mlp` (enter, exit), `@forward` (a phase), `a=10` and `a=-10` (bytes at address a)."""
    events, marks = [], []
    for word in script.split():
        if word[0] in "><@":
            marks.append(Mark(len(events), {">": "enter", "<": "exit", "@": "phase"}[word[0]], word[1:]))
        else:
            events.append(Event(ord(word[0]), int(word[2:])))
    return History(events, marks)


def test_bytes_belong_to_the_innermost_module_if_they_outlive_the_forward_pass():
    history = history_of("w=1000 @forward > >mlp a=10 >mlp.fc b=20 t=300 t=-300 <mlp.fc a=-10 a=5 <mlp c=7 <")
    figures = history.forward_figures(0)
    assert figures.activation_bytes == {(0, "mlp.fc"): 20, (0, "mlp"): 5, (0, ""): 7}
    assert figures.forward_peak_bytes == {(0, "mlp.fc"): 320, (0, "mlp"): 330, (0, ""): 330}
    assert history.peak_place() == Place("forward", "mlp.fc")


def test_later_micro_batches_and_recompute_replays_do_not_count():
    history = history_of("@forward > >mlp a=10 <mlp < @backward >mlp b=500 <mlp b=-500 @forward > >mlp c=99 <mlp <")
    assert history.forward_figures(0).activation_bytes == {(0, "mlp"): 10}
    assert history.peak_place() == Place("backward", "mlp")


def test_an_address_that_is_used_again_does_not_lend_its_role_to_the_peak():
    history = history_of("w=1000 s=30 @forward m=200 m=-200 @optimizer m=50")
    parts = history.peak_parts({ord("w"): "weights", ord("m"): "optimizer"})
    assert parts == {"weights": 1000, "gradients": 0, "optimizer": 0, "activations": 200, "workspace": 30}


def allocator_with(entries, counted):
    """A meter on the part of `torch.cuda` that it reads, started when 3 blocks had already been allocated."""
    from memtwin.probes.cuda.allocator import AllocatorMeter

    blocks = {"allocated": 3, "freed": 0}
    cuda = SimpleNamespace(
        init=lambda: None,
        current_device=lambda: 1,
        memory_stats_as_nested_dict=lambda: {"allocation": {"all": blocks}},
        memory=SimpleNamespace(
            _record_memory_history=lambda **_: None, _snapshot=lambda: {"device_traces": [[], entries]}
        ),
    )
    meter = AllocatorMeter(cuda)
    blocks["freed"] += counted
    return meter


@pytest.mark.probe
def test_the_allocators_records_become_events_of_rounded_size():
    actions = ["segment_alloc", "alloc", "free_requested", "free_completed", "snapshot"]
    meter = allocator_with([{"action": action, "addr": 7, "size": 513} for action in actions], counted=2)
    assert meter.position() == 2
    assert meter.events() == [Event(7, 1024), Event(7, -1024)]


@pytest.mark.probe
def test_records_that_miss_allocations_are_an_error():
    with pytest.raises(ProbeError, match="PYTORCH_CUDA_ALLOC_CONF"):
        allocator_with([], counted=2).events()
