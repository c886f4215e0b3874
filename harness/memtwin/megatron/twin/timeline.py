"""A rank's second step for PyTorch's memory_viz: its state, one micro-batch in detail, and the optimizer step."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise

from memtwin.megatron.job import Job
from memtwin.megatron.twin.estimator import Twin
from memtwin.megatron.twin.step.phases import PARTS, PHASES, highest
from memtwin.megatron.twin.step.pipeline import run_chunk
from memtwin.memory_viz import Allocation, Frame, Release
from memtwin.tape.autograd import Tape
from memtwin.tape.rows import dotted

_OTHERS = "other micro-batches in flight, and buffers of the schedule"


class _Recorded(Tape):
    backward_from = 0

    def backward(self) -> None:
        start = len(self.log)
        super().backward()
        # Recompute runs backward passes inside this one, which ends last.
        self.backward_from = start

    def events(self) -> Iterator[Allocation | Release]:
        """The log has sizes only, so a release is taken for that of the latest allocation of its size."""
        alive: defaultdict[int, list[int]] = defaultdict(list)
        for (start, end), path in zip(pairwise([*self._positions, len(self.log)]), self._places, strict=True):
            for index in range(start, end):
                phase = "forward" if index < self.backward_from else "backward"
                frames = [Frame(dotted(path[:depth]) or "model", 0, phase) for depth in range(len(path), -1, -1)]
                change = self.log[index]
                while change < 0 and (sizes := [size for size, keys in alive.items() if keys]):
                    size = min(sizes, key=lambda size: (size < -change, abs(size + change)))
                    yield Release(alive[size].pop())
                    change += size
                if change > 0:
                    alive[change].append(index)
                    yield Allocation(index, change, frames)
        yield from (Release(key) for keys in alive.values() for key in keys)


def timeline(job: Job, rank: int) -> Iterator[Allocation | Release]:
    parallel = job.parallel
    twin = Twin(job, parallel.context_rank_of(rank), parallel.data_rank_of(rank), parallel.expert_data_rank_of(rank))
    stage = twin.stage(parallel.stage_of(rank))
    moments = [moment for phase in PHASES for moment in phase(stage) if moment.step == 2]
    passes = highest(moment for moment in moments if moment.phase in ("forward", "backward"))
    tapes = [_Recorded() for _ in stage.chunks]
    for tape, (chunk, _) in zip(tapes, stage.chunks, strict=True):
        run_chunk(tape, twin.eager.trees, chunk, defers=False)
    peak, tape = max(((max(accumulate(tape.log)), tape) for tape in tapes), key=lambda pair: pair[0])

    state = dict(zip(PARTS, passes.parts, strict=True))
    activations = state.pop("activations")
    yield from (_block(name, size) for name, size in state.items())
    yield _block(_OTHERS, activations - peak)
    yield from tape.events()
    yield Release(_OTHERS)
    stepping = highest(moment for moment in moments if moment.phase == "optimizer")
    yield _block("optimizer step", stepping.bytes - sum(state.values()))
    yield Release("optimizer step")


def _block(name: str, size: int) -> Allocation:
    return Allocation(name, max(size, 0), [Frame(name, 0, "twin")])
