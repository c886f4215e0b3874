"""The moments of a training step that can hold a rank's peak."""

from memtwin.megatron.twin.rows import dotted
from memtwin.megatron.twin.state.planner import State
from memtwin.megatron.twin.step.pipeline import Loads
from memtwin.profile import Place


def moments_of(state: State, loads: Loads, step: int) -> list[tuple[int, Place, tuple[int, ...]]]:
    """The moments of a step that can hold its peak, each with its bytes, its place and its parts."""
    needs, (peak, workspace, lingering, gathered, unreduced) = state.optimizer, loads
    before, after = needs.main + needs.moments * (step > 1), needs.main + needs.moments
    gradients, activations = state.gradients + needs.main_gradients, peak.bytes - gathered - unreduced
    stepping = max(before + state.zero_count_scratch, after + needs.scratch)
    moments = [
        (
            Place(peak.phase, dotted(peak.place) or None),
            (state.weights + gathered, state.gradients + unreduced, before, activations, workspace),
        ),
        (Place("optimizer"), (state.weights, gradients, stepping, lingering, workspace)),
    ]
    if state.prefetched:
        moments.append((Place("optimizer"), (state.weights + state.prefetched, gradients, after, lingering, workspace)))
    return [(sum(parts), place, parts) for place, parts in moments]


def resident_bytes(state: State) -> int:
    """What is left of the state after a step."""
    needs = state.optimizer
    return state.weights + state.prefetched + state.gradients + needs.main_gradients + needs.main + needs.moments
