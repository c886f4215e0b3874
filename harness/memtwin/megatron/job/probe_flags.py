"""The command line that a probe hands to the installed Megatron's own parser."""

import re
from collections.abc import Iterator

from memtwin.errors import CannotRunHere
from memtwin.megatron.job.arguments import Args, is_set, parse_arguments
from memtwin.megatron.job.checks import uses_torch_norm
from memtwin.megatron.job.derive import vocabulary
from memtwin.megatron.job.flags import Flag, defaults, flag_table
from memtwin.megatron.job.job import Job
from memtwin.megatron.job.versions import (
    EARLIER_DEFAULTS,
    EVALUATION_CHECKS_ITS_BATCH,
    Version,
    format_version,
    parse_version,
)


def flags_for_probe(job: Job, installed: str) -> list[str]:
    """The job's flags that bear on memory, meaning to Megatron `installed` what they meant to the job's version.

    The values are the user's own, so that a mistake in memtwin's arithmetic cannot hide by reaching both sides.
    The probe adds the data, the tokenizer (NullTokenizer), the learning rate and the length of the run.
    """
    target = parse_version(installed)
    version = parse_version(job.megatron_version or installed)
    args, active, _ = parse_arguments(job.flags, version)
    values = vars(args)

    argv: list[str] = []
    for flag in active:
        if not flag.for_probe or flag.dest == "vocab_size":
            continue
        if flag.versions.covers(target):
            argv += [flag.name, *job.flags[flag.name]]
        elif is_set(values, flag.dest, target) and target < flag.versions.since:
            raise CannotRunHere(
                f"{flag.name} needs Megatron {format_version(flag.versions.since)}, but {installed} is installed. "
                "Upgrade megatron-core, or drop the flag."
            )
    argv += ["--vocab-size", str(vocabulary(args, version))]
    argv += _changed_defaults(args, {flag.dest for flag in active}, version, target)
    argv += _checkpoint_format(args)
    if args.sft:
        # The same packing, without the conversations and their tokenizer.
        argv.append("--dataloader-inter-document-masking")
    if job.settings.cuda_graph_impl == "full_iteration":
        # Megatron 0.19 insists on it.
        argv.append("--no-check-for-nan-in-loss-and-grad")
    if args.decrease_batch_size_if_needed and EVALUATION_CHECKS_ITS_BATCH.covers(target):
        # A probe evaluates nothing, but Megatron wants a batch for it that splits evenly.
        argv += ["--eval-global-batch-size", str(args.micro_batch_size * job.parallel.data)]
    if uses_torch_norm(args) and not args.no_persist_layer_norm:
        argv.append("--no-persist-layer-norm")
    return argv


def flags_that_the_twin_ignores(job: Job, installed: str) -> list[list[str]]:
    """The rest of the user's flags for the training step, each with its values. A probe adds those that Megatron takes.

    They are classed as having no effect, or their feature is off. Were they dropped, a probe could not show that to
    be wrong. Nobody has checked their values, so only plain words and numbers go.
    """
    read = parse_arguments(job.flags, parse_version(job.megatron_version or installed)).active
    ignored = [name for name in job.flags if flag_table()[name].for_probe and flag_table()[name] not in read]
    plain = re.compile(r"(\w|-\d)[\w.+-]*")
    return [[name, *job.flags[name]] for name in ignored if all(map(plain.fullmatch, job.flags[name]))]


def _changed_defaults(args: Args, given: set[str], version: Version, target: Version) -> Iterator[str]:
    for dest in dict.fromkeys(dest for dest, _, _ in EARLIER_DEFAULTS):
        value = defaults(version)[dest]
        if dest in given or value is None or value == defaults(target)[dest]:
            continue
        flag = next((flag for flag in flag_table().values() if _can_set(flag, dest, value, target)), None)
        if flag and (not flag.gates or any(is_set(vars(args), gate, version) for gate in flag.gates)):
            yield from [flag.name] if flag.is_switch else [flag.name, str(value)]


def _can_set(flag: Flag, dest: str, value: object, target: Version) -> bool:
    return flag.dest == dest and flag.versions.covers(target) and (not flag.is_switch or value == (flag.kind == "on"))


def _checkpoint_format(args: Args) -> list[str]:
    """A probe saves nothing, but Megatron lets these features run with one format only."""
    if args.use_megatron_fsdp:
        return ["--ckpt-format", "fsdp_dtensor"]
    if args.overlap_param_gather_with_optimizer_step:
        return ["--ckpt-format", "torch"]
    return []
