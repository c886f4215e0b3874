"""What differs between releases of DeepSpeed. Each rule is the first release that behaves so; `job.has` tests it."""

import re

Release = tuple[int, ...]
UPSTREAM = "Upstream failure, not an error of the estimate:"
OLDEST, NEXT = (0, 18), (0, 21)  # The rules were read from the releases between these.

BF16_OVERFLOW_CHECK = (0, 19, 3)  # By default. fp16 gradients were always checked.
ZERO_3_WITH_AUTOTP = (0, 19, 4)
GATHERED_OUTPUTS = (0, 19, 4)  # A column layer can gather its output, and the plan for the head is read.
WHOLE_HEADS = (0, 19, 6)  # Shards are whole groups of heads, or grains. `torch.chunk` cut through them before.
STRICT_PLANS = (0, 19, 6)  # A plan with an unknown style is refused. The layers' names took its place before.
OVERFLOW_CHECK_IN_PLACE = (0, 19, 6)  # It made two fp32 copies and three masks of each gradient before.
FALCON_KV_HEADS = (0, 19, 7)  # With transformers 5, a multi-query Falcon counts as having one KV head.
HYBRID_LLAMA_5 = (0, 19, 7)  # The hybrid engine can read the Llama config of transformers 5.
SPLIT_VOCABULARY = (0, 19, 8)  # The head, and an embedding that is tied to it, can stay split through the loss.
FP32_PARTITION = (0, 19, 8)  # ZeRO 1 and 2 accumulate in one fp32 buffer of the rank's share, if they are asked to.
OFFLOAD_CLONES = (0, 19, 8)  # Under offload, a gradient that is larger than the bucket is cloned.
RELAYOUT_KEPT = (0, 20)  # Under ZeRO 3, the hybrid engine writes its re-layout back to the shards.
KV_COPIES = (0, 20)  # GPT-BigCode's query heads are dealt out, and every rank gets the one KV head.
FLAT_HOST_SUMS = (0, 20)  # Offload sums micro-batches in a buffer of the share. Each parameter had its own before.
SHARED_MASTER = (0, 20)  # In fp32, ZeRO 3 updates its shard of the weights in place, and keeps no second copy.
MASTER_THROUGH_GPU = (0, 20)  # ZeRO 3 narrows each pinned fp32 sub-group on the GPU, unless it is to bf16.

# A config is refused before the first release that has one of its keys, and once that is removed.
KEYS_SINCE = {
    **dict.fromkeys(("compute_grad_norm", "parameter_alignment"), (0, 19, 7)),
    **dict.fromkeys(("vocab_parallel_lm_head", "vocab_parallel_ce_backend"), SPLIT_VOCABULARY),
    **dict.fromkeys(("vocab_parallel_embedding", "retain_gpu_grad_partition_until_step", "reflow"), (0, 20)),
}
KEYS_REMOVED = {
    **dict.fromkeys(("nebula", "compression_training", "quantize_training", "sparse_attention"), (0, 19, 7)),
    **dict.fromkeys(("mics_shard_size", "mics_hierarchical_params_gather"), (0, 19, 7)),
    **dict.fromkeys(("amp", "sparse_gradients", "eigenvalue", "elasticity", "graph_harvesting"), (0, 19, 8)),
    **dict.fromkeys(("curriculum_learning", "progressive_layer_drop", "zeropp_loco_param"), (0, 19, 8)),
}

# Releases of transformers. Between the first two it does not export GPT-NeoX's layer, so the hybrid engine skips that.
HYBRID_MISSES_NEOX = (4, 45), (4, 52)
HYBRID_FAILS_FROM = {"gpt_neox": (4, 52), "bloom": (4, 44)}


def release(version: str) -> Release:
    """A version without a third number stands for the last of its series."""
    return (*map(int, re.findall("[0-9]{1,9}", version)[:3]), 999)[:3]
