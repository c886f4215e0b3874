"""The twin's arithmetic shortcuts, each against the plain simulation that it stands for."""

import random
from collections import Counter
from functools import partial
from math import lcm
from types import SimpleNamespace

import schedule_simulation
from random_jobs import random_job

from memtwin.megatron.twin.layout import stages_of
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import vector
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.state.buckets import START_ALIGNMENT, ParameterList, round_up, shard
from memtwin.megatron.twin.step.pipeline import run_chunk
from memtwin.megatron.twin.step.schedule import FirstUse, Interleaved, OneForwardOneBackward, Order, Passes, last_inputs
from memtwin.tape.autograd import Span, Tape
from memtwin.tape.folding import FoldingTape

HIDDEN = 512


def figures(tape, trees, chunk):
    passes = run_chunk(tape, trees, chunk, defers=False)
    return passes.forward.peak, passes.backward.peak, passes.in_flight, tape.workspaces


def test_folded_layers_give_what_running_every_layer_gives():
    for seed in range(400):
        job, text, rank = random_job(seed)
        settings = job.settings
        offloads = settings.cpu_offloading_num_layers or settings.fine_grained_activation_offloading
        if offloads or settings.cuda_graph_impl != "none" or settings.overlap_moe_expert_parallel_comm:
            continue
        trees = Trees(Model.of(job, job.parallel.context_rank_of(rank)))
        for chunk, _ in stages_of(job)[job.parallel.stage_of(rank)]:
            assert figures(FoldingTape({}), trees, chunk) == figures(Tape(), trees, chunk), text


def random_passes(rng, receives, sends):
    held = HIDDEN * (rng.choice([0, 1, 17, 34]) + rng.randint(1, 60) * (not sends))
    forward, backward = Span(0, held + HIDDEN * rng.randint(1, 5), ()), Span(0, HIDDEN * rng.randint(1, 8), ())
    return Passes(forward, backward, held + HIDDEN * receives, 0, receives, sends)


def random_first_use(rng, chunks):
    needs = [HIDDEN * rng.choice([0, 1, 30]) for _ in chunks]
    peaks = [passes.backward.peak + rng.randint(0, need) for passes, need in zip(chunks[::-1], needs, strict=True)]
    absent = [sum(needs[begun:]) for begun in range(len(chunks) + 1)]
    return FirstUse(absent, peaks, chunks[-1].forward.peak - HIDDEN * rng.randint(0, 1))


def first_peak(schedule, first):
    return schedule.peak().bytes if schedule.peaks_late() else schedule.first_peak(first)


def test_the_peak_without_interleaving_is_that_of_the_schedule_played_in_full():
    for seed in range(600):
        rng = random.Random(seed)
        stages, micro_batches = rng.randint(1, 5), rng.randint(1, 8)
        stage = rng.randrange(stages)
        passes = random_passes(rng, stage > 0, stage < stages - 1)
        if 0 < stage == stages - 1 and rng.random() < 0.3:
            passes = passes._replace(left_over=HIDDEN * rng.randint(2, 40))
        model = SimpleNamespace(parallel=SimpleNamespace(pipeline=stages), hidden=HIDDEN)
        schedule, first = OneForwardOneBackward(model, stage, micro_batches, passes), random_first_use(rng, [passes])
        play = partial(schedule_simulation.one_forward_one_backward, passes, HIDDEN, stage, stages, micro_batches)
        assert (schedule.peak().bytes, last_inputs(model, [(passes, 1)])) == play(), seed
        assert first_peak(schedule, first) == play(first)[0], seed


def test_the_interleaved_peak_is_that_of_the_schedule_played_in_full():
    for seed in range(600):
        rng = random.Random(seed)
        stages, count = rng.randint(2, 5), rng.randint(2, 6)
        stage, group = rng.randrange(stages), stages + rng.choice([0, 0, 1, 2])
        micro_batches = group * rng.randint(1, 4) + rng.choice([0, 0, stages])
        overlaps, prefetches = rng.choice([(False, False), (True, False), (True, False), (True, True)])
        runs = [(random_passes(rng, stage > 0, True), 1)]
        while (missing := count - 1 - sum(number for _, number in runs)) > 0:
            runs.append((random_passes(rng, True, True), rng.randint(1, missing)))
        runs.append((random_passes(rng, True, stage < stages - 1), 1))
        settings = SimpleNamespace(
            overlap_p2p_comm=overlaps,
            overlap_p2p_comm_warmup_flush=prefetches,
            microbatch_group_size_per_vp_stage=group,
        )
        model = SimpleNamespace(
            settings=settings, parallel=SimpleNamespace(pipeline=stages, virtual=count), hidden=HIDDEN
        )
        schedule = Interleaved(model, stage, Order(model, micro_batches), runs, defers=False)
        layout, first = (stage, stages, micro_batches, group), random_first_use(rng, schedule.chunks)
        play = partial(schedule_simulation.interleaved, schedule.chunks, HIDDEN, *layout, overlaps, prefetches)
        assert (schedule.peak().bytes, last_inputs(model, runs)) == play(), seed
        assert first_peak(schedule, first) == play(first)[0], seed


def shard_one_by_one(parameters, size, alignment, ranks, rank):
    buckets, filled = [[]], 0
    for parameter in parameters:
        if parameter.is_tied_across_stages:
            buckets.append([])
        start = round_up(filled, START_ALIGNMENT) if buckets[-1] else 0
        filled = start + parameter.elements
        buckets[-1].append((parameter, start, filled))
        if parameter.is_tied_across_stages or (size and filled >= size):
            buckets.append([])
    total, pieces = 0, Counter()
    for bucket in filter(None, buckets):
        padded = round_up(bucket[-1][2], alignment)
        total += padded
        for parameter, start, end in bucket:
            if (elements := min(end, padded // ranks * (rank + 1)) - max(start, padded // ranks * rank)) > 0:
                pieces[parameter._replace(elements=elements)] += 1
    return total, pieces


def test_buckets_fall_as_if_filled_one_parameter_at_a_time():
    for seed in range(300):
        rng = random.Random(seed)
        head, layer, tail = (
            [
                vector(rng.choice([7, 64, 1000, 5000]))._replace(is_tied_across_stages=may_tie and rng.random() < 0.3)
                for _ in range(count)
            ]
            for count, may_tie in ((rng.randint(0, 2), True), (rng.randint(1, 6), False), (rng.randint(0, 2), True))
        )
        layers, ranks = rng.randint(1, 30), rng.choice([1, 2, 3, 8])
        layout = rng.choice([None, 500, 6000, 40_000]), lcm(ranks, 128), ranks, rng.randrange(ranks)
        runs = [(head, 1), (layer, layers), (layer[1:], rng.randint(0, 9)), (tail, 1)]
        expected = shard_one_by_one([each for part, times in runs for each in part * times], *layout)
        assert shard(ParameterList(runs), *layout) == expected, seed
