"""Everything about a job's flags that depends on a package's version, each rule with its reason.

Which flags a version has is recorded with the flags, in settings.py and flags.txt.
"""

from typing import NamedTuple

from memtwin.stack import NEWEST, Stack
from memtwin.stack import Version as Version
from memtwin.stack import format_version as format_version
from memtwin.stack import parse_version as parse_version

NEWEST_VERSION = format_version(NEWEST.megatron)
OLDEST_VERSION = "0.13"


class Span(NamedTuple):
    """The versions in which something holds, both ends included."""

    since: Version = (0, 0)
    until: Version = (999, 0)
    package: str = "megatron"

    def covers(self, version: Version) -> bool:
        return self.since <= version <= self.until

    def holds(self, stack: Stack) -> bool:
        return self.covers(getattr(stack, self.package))


# NullTokenizer put its end-of-document token after the --vocab-size others; later it became the last of them.
NULL_TOKENIZER_ADDS_ONE = Span(until=(0, 17))
# Since 0.16, tensor ranks can share a query group.
QUERY_GROUPS_NEED_ONE_RANK = Span(until=(0, 15))
# Since 0.21, only a learned position table has to cover the sequence.
POSITIONS_BOUND_EVERY_EMBEDDING = Span(until=(0, 20))
# Late 0.18 and 0.19 turn TE's cross entropy away as numerically unstable. Later versions take that of TE 2.19 or newer.
TE_CROSS_ENTROPY_DISABLED = Span(since=(0, 19), until=(0, 19))
# That cross entropy takes bf16 and fp32 only.
TE_HAS_STABLE_CROSS_ENTROPY = Span(since=(2, 19), package="transformer_engine")
# Later versions pad the narrower of keys and values for flash-attn 2.
FLASH_NEEDS_EVEN_HEADS = Span(until=(2, 16), package="transformer_engine")
# With experts, local layers end in Apex's norm, which has no RMSNorm.
LOCAL_EXPERTS_NEED_LAYER_NORM = Span(until=(0, 19))
# The trace shows this for the versions that it can run. For earlier ones it is only a warning.
EXPERTS_FAIL_ON_BIASES = Span(since=(0, 19))
# Megatron's logging of router losses divides by the number of MoE layers.
EXPERTS_NEED_A_LAYER = Span(since=(0, 21))
# Offload would make views of one QKV tensor contiguous, which fused attention's backward does not expect.
OFFLOAD_REFUSES_VIEWS = Span(since=(0, 21))
# Earlier versions let FSDP's own dtypes win, and say nothing.
FSDP_REFUSES_NARROW_GRADIENTS = Span(since=(0, 21))
# The offloading optimizer copies FSDP's distributed gradients into plain tensors, which torch refuses.
FSDP_CANNOT_OFFLOAD = Span(since=(0, 19))
# Without sharding FSDP has no buffer of weights, where it looks for the FP8 ones.
FSDP_FP8_NEEDS_SHARDING = Span(since=(0, 19))
# FSDP reduces a layer's buckets in one call, and now checks that they are of one dtype.
FSDP_REFUSES_MIXED_GRADIENTS = Span(since=(0, 21))
# The loss scaler reads every parameter's gradient, and FSDP gives none to one of which a rank holds nothing.
FSDP_CANNOT_UNSCALE = Span(since=(0, 19))
# Clipping takes only fp32 gradients, and FSDP gives them the dtype of the main weights.
CLIPPING_NEEDS_FP32 = Span(since=(0, 19), until=(0, 19))
# Distributed Muon wraps its optimizers only for bf16, and then takes them for wrapped.
DISTRIBUTED_MUON_NEEDS_BF16 = Span(since=(0, 19))
# TE cannot move MXFP8 weights into a buffer. Since 0.21, --fp8-param-gather turns on the way round that.
MXFP8_GATHER_NEEDS_REUSE = Span(until=(0, 20))
# TE 2.16 has no all-gather attention for packed sequences, and 2.21 has. The versions between are given the benefit.
GATHERED_ATTENTION_IS_UNPACKED = Span(until=(2, 16), package="transformer_engine")
# Padding changes the router's choices in place, which some backward passes need. Later versions pad a copy.
PADDING_OVERWRITES_CHOICES = Span(until=(0, 19))
# The op fuser takes grouped tensors, which only --moe-grouped-gemm turns on.
FUSED_EXPERTS_NEED_GROUPED_GEMM = Span(since=(0, 21))
# A hybrid's MTP leaves recompute to its own stack of layers, where it used to have a checkpoint around the whole.
HYBRID_MTP_RECOMPUTES_ITSELF = Span(since=(0, 20))
# TE's op fuser recomputes no gated activation, and now says so.
FUSED_GLU_CANNOT_RECOMPUTE = Span(since=(2, 20), package="transformer_engine")
# Evaluation takes the --global-batch-size as given, before --decrease-batch-size-if-needed applies.
EVALUATION_CHECKS_ITS_BATCH = Span(since=(0, 19))
# Since 0.19, sparse attention absorbs the keys' up projection into the queries.
SPARSE_ATTENTION_EXPANDS_KEYS = Span(until=(0, 18))

# (argument, its earlier default, the versions that had it). The newest stands with the flag.
EARLIER_DEFAULTS: tuple[tuple[str, object, Span], ...] = (
    ("moe_grouped_gemm", False, Span(until=(0, 20))),
    ("moe_token_dispatcher_type", "allgather", Span(until=(0, 20))),
    ("muon_tp_mode", "blockwise", Span(until=(0, 19))),
    ("dsa_kernel_backend", "none", Span(until=(0, 19))),
    ("megatron_fsdp_main_grads_dtype", "fp32", Span(until=(0, 18))),
    ("data_parallel_sharding_strategy", "no_shard", Span(until=(0, 17))),
)
