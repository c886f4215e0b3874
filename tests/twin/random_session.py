"""Holds the twin against the trace on random jobs, and shrinks each miss to a case file. `nox -s random` runs this."""

import argparse
import pickle
import secrets
import sys
from collections import Counter
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import random_jobs
import yaml

from memtwin import MemtwinError, compare, estimate
from memtwin.errors import CannotRunHere
from memtwin.probes import Prober
from memtwin.validation.cases import digest

LEAST_AGREEING, MOST_REFUSED = 0.99, 0.1
PACKAGES = {"megatron_version": "megatron-core", "torch_version": "torch", "te_version": "transformer-engine"}
TIME_LIMIT = 90


def installed_stack():
    return {option: ".".join(version(package).split(".")[:2]) for option, package in PACKAGES.items()}


def worker_of(flags):
    """A prober starts anew for another GPU or environment, so jobs are best traced in the order of this."""
    return flags.get("--gpu", "h100"), "--fine-grained-activation-offloading" in flags


class Outcome(NamedTuple):
    kind: str
    """`within` all tolerances, `refused` by both sides, or `miss`."""
    details: dict[str, str]
    """For a miss: each thing that differs, and how."""


class Judge(ExitStack):
    def __init__(self, prober=None, cache=None):
        super().__init__()
        self.stack, self._cache = installed_stack(), cache
        self._prober = prober or self.enter_context(Prober("trace", time_limit=TIME_LIMIT))

    def draw(self, seed):
        return random_jobs.draw(seed, random_jobs.REFUSED_SHARE, **self.stack)

    def trace(self, flags, rank):
        """The profile, or what stopped Megatron."""
        stored = self._cache and self._cache / digest([flags, rank, self.stack])
        if stored and stored.exists():
            return pickle.loads(stored.read_bytes())
        try:
            result = self._prober.measure(random_jobs.load_unchecked(flags, **self.stack), [rank])
        except MemtwinError as error:
            result = error
        if stored:
            stored.write_bytes(pickle.dumps(result))
        return result

    def judge(self, flags, place):
        rank, _ = random_jobs.command(flags, place)
        refusal, traced = random_jobs.refusal(flags, **self.stack), self.trace(flags, rank)
        if refusal:
            return self._judge_refusal(flags, refusal, traced)
        if isinstance(traced, MemtwinError):
            return Outcome(
                "miss",
                {"cannot run here" if isinstance(traced, CannotRunHere) else "only Megatron refuses": str(traced)},
            )
        failures = compare(estimate(random_jobs.load(flags, **self.stack), [rank]), traced).failures
        details = {
            f"{check.module_type or 'rank'} {check.quantity}": check.problem
            or f"{check.estimated:,} against {check.measured:,} ({check.error:+.2%})"
            for check in failures
        }
        return Outcome("miss" if details else "within", details)

    def _judge_refusal(self, flags, refusal, traced):
        """One stage's failure stops the whole job, so the first, the last and a middle rank get a hearing too."""
        for place in (0, 0.999, 0.5):
            if not isinstance(traced, MemtwinError):
                traced = self.trace(flags, random_jobs.command(flags, place)[0])
        is_only_slow = "ran past" in str(traced) and "never ends" not in refusal
        if not isinstance(traced, MemtwinError) or isinstance(traced, CannotRunHere) or is_only_slow:
            return Outcome("miss", {"only the twin refuses": refusal})
        return Outcome("refused", {"twin": refusal, "Megatron": str(traced)})

    def shrink(self, flags, place, symptom):
        """Drop flags, many at a time and then singly, until the symptom would go with any one more."""

        def persists(fewer):
            refusal = random_jobs.refusal(fewer, **self.stack)
            is_alike = refusal is not None and bool(refusal) == (symptom == "only the twin refuses")
            return is_alike and symptom in self.judge(fewer, place).details

        before = None
        while flags is not before:
            before = flags
            # Flags that are only valid together stand side by side, so every two neighbours get a try.
            for width, stride in ((16, 16), (8, 8), (4, 4), (2, 1), (1, 1)):
                optional = [name for name in flags if name not in random_jobs.REQUIRED]
                for start in range(0, len(optional), stride):
                    fewer = {
                        name: values for name, values in flags.items() if name not in optional[start : start + width]
                    }
                    flags = fewer if fewer != flags and persists(fewer) else flags
        return flags


def write_case(path, flags, note):
    text, options = random_jobs.arguments(flags)
    given = {name: values or True for name, values in random_jobs.by_name(text).items()}
    case = {"SCHEMA": 1, "WORLD_SIZE": options["world_size"], "GPU": options["gpu"], "MODEL_ARGS": given}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"# {' '.join(note.split())}\n{yaml.safe_dump(case, sort_keys=False)}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="of the first job; default: fresh")
    parser.add_argument("--jobs", type=int, default=400)
    parser.add_argument("--shrink", type=int, default=8, help="how many misses to shrink, at about a minute each")
    parser.add_argument("--out", type=Path, default="reports/random", help="folder for the case files")
    parser.add_argument("--cache", type=Path, help="folder that keeps the traces; empty it when the probe changes")
    options = parser.parse_args(argv)
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    print(f"Drawing {options.jobs} jobs from seed {options.seed}.", flush=True)

    with Judge(cache=options.cache) as judge:
        drawn = {seed: judge.draw(seed) for seed in range(options.seed, options.seed + options.jobs)}
        outcomes = {}
        for seed in sorted(drawn, key=lambda seed: worker_of(drawn[seed][0])):
            kind, details = outcomes[seed] = judge.judge(*drawn[seed])
            if details:
                print(f"\nSeed {seed}, {kind}: {random_jobs.command(*drawn[seed])[1]}")
                print(*(f"  {what}: {how}" for what, how in details.items()), sep="\n", flush=True)
        for seed in [seed for seed, outcome in outcomes.items() if outcome.kind == "miss"][: options.shrink]:
            (flags, place), symptom = drawn[seed], next(iter(outcomes[seed].details))
            flags, path = judge.shrink(flags, place, symptom), options.out / f"seed-{seed}.yaml"
            how, (rank, _) = judge.judge(flags, place).details[symptom], random_jobs.command(flags, place)
            write_case(path, flags, f"On rank {rank}, {symptom}: {how}")
            print(f"Wrote {path}.", flush=True)

    counts = Counter(outcome.kind for outcome in outcomes.values())
    print(
        f"\nOf {options.jobs} jobs from seed {options.seed}, {counts['within']} are within all tolerances, "
        f"{counts['refused']} are refused by both sides, and {counts['miss']} miss."
    )
    agreeing = counts["within"] + counts["refused"]
    return int(agreeing < LEAST_AGREEING * options.jobs or counts["refused"] > MOST_REFUSED * options.jobs)


if __name__ == "__main__":
    sys.exit(main())
