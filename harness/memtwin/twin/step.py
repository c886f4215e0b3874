"""The moments of a training step that can hold a rank's peak."""

from memtwin.profile import Place
from memtwin.twin.rows import dotted
from memtwin.twin.schedule import Peak
from memtwin.twin.state import State


def moments_of(
    state: State, activations: Peak, workspace: int, lingering: int, step: int
) -> list[tuple[int, Place, tuple[int, ...]]]:
    """The moments of a step that can hold its peak, each with its bytes, its place and its parts."""
    before = state.optimizer if step > 1 else state.optimizer_before_first_step
    gradients = state.gradients + state.main_gradients
    optimizer = max(before + state.zero_count_scratch, state.optimizer + state.step_scratch)
    moments = [
        (
            Place(activations.phase, dotted(activations.place) or None),
            (state.weights, state.gradients, before, activations.bytes, workspace),
        ),
        (Place("optimizer"), (state.weights, gradients, optimizer, lingering, workspace)),
    ]
    return [(sum(parts), place, parts) for place, parts in moments]


def resident_bytes(state: State) -> int:
    """What is left of the state after a step."""
    return state.weights + state.gradients + state.main_gradients + state.optimizer
