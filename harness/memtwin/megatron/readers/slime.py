"""The command of slime, which takes Megatron's flags beside its own, and sets some of Megatron's itself."""

from memtwin.inputs.argv import Written, respell
from memtwin.megatron.job.argv import collect, find_flag
from memtwin.megatron.job.assumed import number
from memtwin.megatron.readers.accounting import is_listed
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.launch import Launch, as_megatron

_SIZES = {"--actor-num-nodes": 1, "--actor-num-gpus-per-node": 8}
ALSO_SETS = {"--context-parallel-size": ("--context-parallel-size",)}
"""Flags of Megatron's from which slime derives others."""


def takes(name: str, words: tuple[str, ...]) -> bool:
    return is_listed("slime", name[2:].replace("-", "_"), " ".join(words))


def read_slime(launch: Launch) -> Description:
    given = {respell(name): words for name, words in launch.flags}
    own = {name for name in given if takes(name, given[name])}
    flags = [(name, words) for name, words in launch.flags if respell(name) not in own]
    known = collect([(name, words) for name, words in flags if find_flag(name)], [])

    size: int | str = number(given, "--actor-num-nodes") * number(given, "--actor-num-gpus-per-node", 8)
    size = next((launch.unsettled[name] for name in _SIZES if name in launch.unsettled), size)
    # Every micro-batch is one row of samples end to end.
    fixed: list[Written] = [("--use-distributed-optimizer", ()), ("--sft", ())]
    fixed += [] if "--fp16" in known else [("--bf16", ())]
    if "--num-experts" in known and known.get("--moe-token-dispatcher-type", ("allgather",)) == ("allgather",):
        fixed.append(("--moe-token-dispatcher-type", ("alltoall",)))
    if "--multi-latent-attention" in known and "--rope-type" not in known:
        fixed.append(("--rope-type", ("yarn",)))

    gaps, length_flag = {}, ""
    tokens = number(given, "--max-tokens-per-gpu", 0) * number(known, "--context-parallel-size")
    if "--use-dynamic-batch-size" in given and tokens:
        fixed += [("--seq-length", (str(tokens),)), ("--micro-batch-size", ("1",))]
        length_flag = "--max-tokens-per-gpu"
    else:
        why = f"{launch.place}: without a token budget, slime's micro-batch is as long as its longest samples"
        gaps["--seq-length"] = launch.unsettled.get("--max-tokens-per-gpu", why)
        fixed += [] if "--micro-batch-size" in known else [("--micro-batch-size", ("1",))]
    # slime takes no notice of a limit on positions.
    fixed.append(("--max-position-embeddings", (str(max(tokens, 2**20)),)))
    if "--position-embedding-type" not in known and "--use-rotary-position-embeddings" not in known:
        fixed.pop()

    description = as_megatron(launch._replace(flags=[*flags, *fixed], world_size=size))
    unknown = {name: f"{launch.place}: {why}, so the verdict is unsure." for name, why in _left_out(given).items()}
    return description._replace(
        gaps={**description.gaps, **gaps}, unknown=unknown, launch=launch, length_flag=length_flag
    )


def _left_out(given: dict[str, tuple[str, ...]]) -> dict[str, str]:
    reasons = {}
    if "--colocate" in given and "--debug-train-only" not in given:
        reasons["--colocate"] = "the job shares its GPUs with an inference engine, whose memory is not modelled"
    if "--use-kl-loss" in given or "".join(given.get("--kl-coef", ())).strip("0."):
        name = "--use-kl-loss" if "--use-kl-loss" in given else "--kl-coef"
        reasons[name] = "the job also runs a reference model, which is not modelled"
    if given.get("--loss-type") != ("sft_loss",):
        reasons["--loss-type"] = "only sft_loss is modelled, and a policy's loss keeps further copies of the logits"
    return reasons
