"""Every rule of the twin that depends on the GPU or on a version, with its mechanism.

A Megatron version stands for the container that it is run in: 0.19 goes with TE 2.16, 0.21 with TE 2.21.
"""

from dataclasses import dataclass

from memtwin.job import GPUS, NEWEST_VERSION, Job, Settings
from memtwin.job.versions import parse_version

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True, slots=True)
class Rules:
    cublas_workspace: int
    """What torch gives cuBLAS, once for the forward thread and once for the backward thread."""
    te_workspace: int
    """What TE gives cuBLASLt, once."""
    sm_count: int
    fp8_in_any_layout: bool
    """Blackwell's FP8 products need no transposed copies."""
    deterministic_kernels: bool
    attention_backend: str
    """What TE picks among those that Megatron allows: `fused`, `flash` or `unfused`."""
    attention_releases_inputs_early: bool
    """Megatron runs the output projection from a method of its own, after Q, K and V have gone out of scope."""
    fused_embedding_gradient: bool
    """Accumulation fusion covers the word embedding too."""
    embedding_keeps_lookup: bool
    """The lookup's result stays referenced while its transposed copy is reduce-scattered."""
    compiled_cross_entropy_gradient: bool
    """The native fusion compiles an indexed update, for which Inductor holds a second fp32 copy of the logits."""
    cross_entropy_gradient_is_bf16: bool
    """The native fusion casts to bf16 whatever the model's dtype, and autograd casts again."""
    warms_up_what_runs: bool
    """The warm-up runs an activation unfused where the model does, and takes in the native cross entropy."""
    te_cross_entropy_saves_statistics: bool
    """TE keeps two floats and the label per token, and computes the gradient in backward."""
    te_softmax_gradient_in_place: bool
    ring_merges_as_it_goes: bool
    """Ring attention keeps two steps' buffers and outputs, where it used to keep those of every step."""
    gathered_attention_has_spare_output: bool
    """All-gather attention allocates its output twice."""
    te_workspace_comes_first: bool
    """TE's layers allocate it as they are built."""
    moe_releases_early: bool
    """A MoE layer drops the tokens that it received once its experts are done, and its probabilities at its end."""
    latent_copied_before_projection: bool
    """Latent attention makes its keys' latent contiguous itself, where TE used to."""
    mtp_releases_logits: bool
    """A prediction depth's logits go as soon as its loss is known."""
    overlapped_expert_adds_offset: bool
    """The overlapped shared expert has its own copy of unfused SwiGLU, which lacked the offset."""
    router_gives_indices: bool
    """TE's fused router hands DeepEP each token's experts, and no mask."""
    fsdp_has_layer_buckets: bool
    """Each layer has buckets of its own at every level of sharding, and not only where its weights are sharded."""
    fsdp_splits_by_row: bool
    """Matrices whose rows differ in length get separate buckets, where one used to be padded to suit them all."""
    fsdp_caps_communication: bool
    """FSDP holds at most a billion elements in flight, where it used to hold at least that many."""
    muon_has_buffers: bool
    """Distributed Muon gathers its matrices in a padded buffer, and leaves the rest to the distributed optimizer."""


def rules_for(job: Job) -> Rules:
    gpu, version = GPUS[job.gpu], parse_version(job.megatron_version or NEWEST_VERSION)
    major = gpu.capability[0]
    deterministic = job.settings.deterministic_mode or job.env.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
    return Rules(
        cublas_workspace=_cublas_workspace(job, large=major == 9 or (major > 9 and version >= (0, 18))),
        te_workspace=32 * MIB + KIB if major >= 9 else 4 * MIB,
        sm_count=gpu.sm_count,
        fp8_in_any_layout=major > 9,
        deterministic_kernels=deterministic,
        attention_backend=_attention_backend(job, major, deterministic, pads_heads=version >= (0, 20)),
        attention_releases_inputs_early=version >= (0, 20),
        fused_embedding_gradient=version >= (0, 20),
        embedding_keeps_lookup=version >= (0, 21),
        compiled_cross_entropy_gradient=version < (0, 21),
        cross_entropy_gradient_is_bf16=version < (0, 20),
        warms_up_what_runs=version >= (0, 21),
        te_cross_entropy_saves_statistics=version >= (0, 20),
        te_softmax_gradient_in_place=version < (0, 20),
        ring_merges_as_it_goes=version >= (0, 21),
        gathered_attention_has_spare_output=version >= (0, 21),
        te_workspace_comes_first=version >= (0, 21),
        moe_releases_early=version >= (0, 20),
        latent_copied_before_projection=version >= (0, 21),
        mtp_releases_logits=version >= (0, 21),
        overlapped_expert_adds_offset=version >= (0, 20),
        router_gives_indices=version >= (0, 20),
        fsdp_has_layer_buckets=version >= (0, 21),
        fsdp_splits_by_row=version >= (0, 21),
        fsdp_caps_communication=version >= (0, 21),
        muon_has_buffers=version >= (0, 20),
    )


def _cublas_workspace(job: Job, large: bool) -> int:
    """`:SIZE:COUNT` pairs in KiB. torch's default grew to 32 MiB first on Hopper, and later on Blackwell."""
    default = ":4096:8" if large or job.settings.deterministic_mode else ":4096:2:16:8"
    numbers = [int(number) for number in (job.env.get("CUBLAS_WORKSPACE_CONFIG") or default).split(":")[1:]]
    return KIB * sum(size * count for size, count in zip(numbers[::2], numbers[1::2], strict=True))


def _attention_backend(job: Job, major: int, deterministic: bool, pads_heads: bool) -> str:
    settings = job.settings
    if settings.attention_backend in ("fused", "flash", "unfused"):
        return settings.attention_backend
    if settings.params_dtype == "fp32":
        return "unfused"
    repeatable_dropout = major > 9 and deterministic and settings.attention_dropout
    if settings.multi_latent_attention and key_channels(settings) != settings.v_head_dim and not pads_heads:
        # flash-attn 2 needs keys and values of one width, and cuDNN on Ampere heads of up to 128.
        return "unfused" if repeatable_dropout or (major < 9 and key_channels(settings) > 128) else "fused"
    # TE prefers cuDNN from Hopper on. With dropout that has no window, and on Blackwell no repeatable backward.
    windowed_dropout = settings.window_size and settings.attention_dropout
    return "flash" if major < 9 or repeatable_dropout or windowed_dropout else "fused"


def key_channels(settings: Settings) -> int:
    latent = settings.qk_head_dim + settings.qk_pos_emb_head_dim
    return latent if settings.multi_latent_attention else settings.kv_channels
