"""Everything about a job's flags that depends on Megatron's version, each rule with its reason.

Which flags a version has is recorded with the flags, in flags.txt.
"""

import re
from typing import NamedTuple

from memtwin.errors import InputError

Version = tuple[int, int]

NEWEST_VERSION = "0.21"
OLDEST_VERSION = "0.13"


class Span(NamedTuple):
    """The versions in which something holds, both ends included."""

    since: Version = (0, 0)
    until: Version = (999, 0)

    def covers(self, version: Version) -> bool:
        return self.since <= version <= self.until


# NullTokenizer put its end-of-document token after the --vocab-size others; later it became the last of them.
NULL_TOKENIZER_ADDS_ONE = Span(until=(0, 17))
# Since 0.16, tensor ranks can share a query group.
QUERY_GROUPS_NEED_ONE_RANK = Span(until=(0, 15))
# Since 0.21, only a learned position table has to cover the sequence.
POSITIONS_BOUND_EVERY_EMBEDDING = Span(until=(0, 20))
# Late 0.18 and 0.19 turn TE's cross entropy away as numerically unstable. Later versions take it with TE 2.19 or newer.
TE_CROSS_ENTROPY_DISABLED = Span(since=(0, 19), until=(0, 19))
# The cross entropy of those later TE versions takes bf16 and fp32 only.
TE_CROSS_ENTROPY_REFUSES_FP16 = Span(since=(0, 20))
# Later versions of TE pad the narrower of keys and values for flash-attn 2.
FLASH_NEEDS_EVEN_HEADS = Span(until=(0, 19))
# With experts, local layers end in Apex's norm, which has no RMSNorm.
LOCAL_EXPERTS_NEED_LAYER_NORM = Span(until=(0, 19))
# Megatron's logging of router losses divides by the number of MoE layers.
EXPERTS_NEED_A_LAYER = Span(since=(0, 21))
# Offload would make views of one QKV tensor contiguous, which fused attention's backward does not expect.
OFFLOAD_REFUSES_VIEWS = Span(since=(0, 21))
# Earlier versions let FSDP's own dtypes win, and say nothing.
FSDP_REFUSES_NARROW_GRADIENTS = Span(since=(0, 21))

# (argument, its earlier default, the versions that had it). flags.txt has the newest defaults.
EARLIER_DEFAULTS: tuple[tuple[str, object, Span], ...] = (
    ("moe_grouped_gemm", False, Span(until=(0, 20))),
    ("moe_token_dispatcher_type", "allgather", Span(until=(0, 20))),
    ("muon_tp_mode", "blockwise", Span(until=(0, 19))),
    ("dsa_kernel_backend", "none", Span(until=(0, 19))),
    ("megatron_fsdp_main_grads_dtype", "fp32", Span(until=(0, 18))),
    ("data_parallel_sharding_strategy", "no_shard", Span(until=(0, 17))),
)


def parse_version(text: str) -> Version:
    """The release series of `0.19`, `0.19.2`, `v0.19.0rc1` or `core_r0.19.0`."""
    match = re.fullmatch(r"(?:core_)?[vr]?(\d{1,3})\.(\d{1,3})(?:[.+a-z][\w.+]*)?", text.strip())
    if not match:
        raise InputError(f"--megatron-version {text!r} is not a version: give one such as {NEWEST_VERSION}.")
    return int(match[1]), int(match[2])


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
