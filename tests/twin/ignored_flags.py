"""Traces jobs with and without the flags that the twin takes to change no figure. `nox -s ignored_flags` runs this.

Those are the flags classed as neutral or as having no effect, and modelled ones whose feature is off.
They go in all at once, and a set is halved only where it makes a difference.
"""

import argparse
import io
import logging
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import random_jobs
from random_session import Judge

from memtwin import MemtwinError
from memtwin.megatron.job.arguments import parse_arguments
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.job.versions import parse_version
from memtwin.validation.compare import Tolerance, compare_within

SIZES = (
    "--num-layers 2 --hidden-size 1024 --num-attention-heads 8 --vocab-size 8000 --seq-length 2048 "
    "--micro-batch-size 2 --micro-batches 2 --replicas 2 --bf16 --swiglu --disable-bias-linear "
    "--position-embedding-type rope"
)
JOBS = {
    "dense": "--use-distributed-optimizer --use-precision-aware-optimizer --overlap-grad-reduce --window-size 128,0",
    "experts": "--num-experts 64 --expert-model-parallel-size 16 --moe-ffn-hidden-size 512 --multi-latent-attention "
    "--moe-expert-capacity-factor 1 --mtp-num-layers 1 --fp8-format hybrid --optimizer muon",
    "FSDP": "--use-megatron-fsdp --grad-reduce-in-bf16 --tensor-model-parallel-size 2 --cpu-offloading-num-layers 1",
    "offloaded optimizer": "--use-distributed-optimizer --use-precision-aware-optimizer --optimizer-cpu-offload",
}
EXACT = Tolerance(peak=0, activations=0, others=0, forward_peak=0)


def other_values(parser):
    """For each flag of Megatron's parser, a value that is not its default, where one can be guessed."""
    values = {}
    for action in parser._actions:
        if action.nargs == 0:
            value = ""
        elif action.choices:
            value = next((each for each in action.choices if each not in (action.default, None)), None)
        elif action.type is int:
            value = 2 * (action.default or 1)
        else:
            value = (action.default or 1) / 2 if action.type is float and action.nargs is None else None
        if value is not None:
            values[action.option_strings[0]] = str(getattr(value, "name", value))
    return values


def is_ignored(name, value, flags, stack):
    """Whether the twin accepts the flag in this job, and makes nothing of it."""
    flag = flag_table().get(name)
    if (
        not flag
        or not flag.for_probe
        or flag.effect == "unmodelled"
        or name in flags
        or random_jobs.refusal(flags | {name: value}, **stack) != ""
    ):
        return False
    given = random_jobs.load(flags | {name: value}, **stack).flags
    return (
        flag.effect == "neutral" or flag not in parse_arguments(given, parse_version(stack["megatron_version"])).active
    )


def culprits(judge, flags, plain, added):
    """Those of the added flags that stop the job or change a figure, each with what happens."""
    traced = judge.trace(flags | dict(added), 0)
    if isinstance(traced, MemtwinError):
        finding = "stops the job", str(traced)
    elif failures := compare_within(replace(traced, evidence="twin"), plain, EXACT).failures:
        worst = failures[0]
        finding = "changes a figure", f"{worst.module_type or 'rank'} {worst.quantity} by {worst.difference:+,}"
    else:
        return []
    if len(added) == 1:
        return [(added[0][0], *finding)]
    halves = added[: len(added) // 2], added[len(added) // 2 :]
    found = [culprit for half in halves for culprit in culprits(judge, flags, plain, half)]
    return found or [(f"Neither half of {len(added)} flags, but their union,", *finding)]


def megatrons_checks():
    """Its flags with other values, and a function that says why it refuses a job. That is far quicker than a trace."""
    sys.path.append(str(Path(__file__).parents[1] / "job"))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import megatron_oracle

    megatron_oracle.pretend_hopper_with_te()
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    megatron_oracle.arguments.add_megatron_arguments(parser)

    def refusal(flags):
        text, options = random_jobs.arguments(flags)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return megatron_oracle.answer(
                parser,
                [*text.split(), "--ckpt-format", "fsdp_dtensor" if "fsdp" in text else "torch_dist"],
                options["world_size"],
            ).get("refusal")

    return other_values(parser), refusal


def main():
    changes, reported = 0, set()
    with Judge() as judge:
        values, refusal = megatrons_checks()
        for title, text in JOBS.items():
            flags = random_jobs.by_name(f"{SIZES} {text}")
            added = {name: value for name, value in values.items() if is_ignored(name, value, flags, judge.stack)}
            # Megatron refuses this with --calculate-per-token-loss, but only as it wraps the model.
            added.pop("--ddp-average-in-collective" if title == "dense" else "--calculate-per-token-loss", None)
            usual, fine, findings = refusal(flags), flags, []
            for name in [name for name in added if name not in reported]:
                if (why := refusal(fine | {name: added[name]})) == usual:
                    fine = fine | {name: added[name]}
                else:
                    findings.append((name, "is refused", why))
            rest = [pair for pair in fine.items() if pair[0] not in flags]
            print(f"{title}: tracing with {len(rest)} of {len(added)} flags", flush=True)
            for name, effect, how in findings + culprits(judge, flags, judge.trace(flags, 0), rest):
                print(f"  {name} {added.get(name, '')} {effect}: {' '.join(str(how).split())[:160]}", flush=True)
                changes += effect == "changes a figure"
                if effect != "is refused":
                    reported.add(name)
    return int(changes > 0)


if __name__ == "__main__":
    sys.exit(main())
