"""Every rule of the twin that depends on the GPU or on a package's version, with its mechanism."""

from memtwin.gpus import GPUS
from memtwin.megatron.job import Job, Settings
from memtwin.stack import Version

KIB, MIB = 2**10, 2**20


class Rules:
    def __init__(self, job: Job) -> None:
        gpu, (megatron, torch, te) = GPUS[job.gpu], job.stack
        major = gpu.capability[0]

        # The GPU

        self.sm_count = gpu.sm_count
        self.te_workspace = 32 * MIB + KIB if major >= 9 else 4 * MIB
        """What TE gives cuBLASLt, once."""
        self.fp8_in_any_layout = major == 10
        """The FP8 products of data-centre Blackwell need no transposed copies."""
        self.deterministic_kernels = (
            job.settings.deterministic_mode or job.env.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
        )

        # torch

        self.cublas_workspace = _cublas_workspace(job, large=major == 9 or (major > 9 and torch >= (2, 12)))
        """What torch gives cuBLAS. The default grew to 32 MiB first on Hopper, and later on Blackwell."""
        self.cublas_workspace_lasts = torch < (2, 15) or job.env.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
        """torch keeps one for each thread and stream. Later versions allocate it for each product."""

        # Transformer Engine

        self.attention_backend = _attention_backend(job, major, self.deterministic_kernels, te)
        """What TE picks among those that Megatron allows: `fused`, `flash` or `unfused`."""
        self.gathered_attention_has_spare_output = te >= (2, 18)
        """All-gather attention allocates its output twice."""
        self.router_gives_indices = te >= (2, 18) and megatron >= (0, 20)
        """TE's fused router hands DeepEP each token's experts, and no mask."""
        self.te_cross_entropy_gradient_is_fp32 = (2, 18) <= te < (2, 19)
        """TE computes the gradient in the forward pass, into an fp32 tensor of its own."""
        self.te_cross_entropy_saves_statistics = te >= (2, 19)
        """TE keeps two floats and the label per token, and computes the gradient in backward."""
        self.te_softmax_gradient_in_place = te < (2, 19)
        self.ring_merges_as_it_goes = te >= (2, 20)
        """Ring attention keeps two steps' buffers and outputs, where it used to keep those of every step."""
        self.te_workspace_comes_first = te >= (2, 20)
        """TE's layers allocate it as they are built."""
        self.norm_overlaps_without_gradients = te >= (2, 21)
        """A layer with a norm used to overlap its gathering only where there would be a backward pass."""

        # Megatron

        self.attention_releases_inputs_early = megatron >= (0, 20)
        """Megatron runs the output projection from a method of its own, after Q, K and V have gone out of scope."""
        self.fused_embedding_gradient = megatron >= (0, 20)
        """Accumulation fusion covers the word embedding too."""
        self.cross_entropy_gradient_is_bf16 = megatron < (0, 20)
        """The native fusion casts to bf16 whatever the model's dtype, and autograd casts again."""
        self.moe_releases_early = megatron >= (0, 20)
        """A MoE layer drops the tokens that it received once its experts are done, and its probabilities at its end.
        Grouped experts drop their inner results before they take the padding off."""
        self.overlapped_expert_has_whole_glu = megatron >= (0, 20)
        """The overlapped shared expert has its own copy of unfused SwiGLU, which lacked the clamps and the offset."""
        self.fused_experts_always_pad = megatron >= (0, 21)
        """Under the op fuser, each expert's rows are padded even where they are not quantized."""
        self.muon_has_buffers = megatron >= (0, 20)
        """Distributed Muon gathers matrices in a padded buffer, and leaves the rest to the distributed optimizer."""
        self.muon_copies_part_by_part = megatron >= (0, 21)
        """Muon copies Q, K and V out of their matrix as it comes to each, and not all at first."""
        self.mamba_scan_is_module = megatron >= (0, 21)
        """It runs in a method of its own too, whose tensors go out of scope before the last projection."""
        self.mamba_transposes_hidden = megatron >= (0, 21)
        """Mamba puts the batch first before its projection, and not after it."""
        self.mamba_projection_uses_muon = megatron < (0, 21)
        self.repeated_layer_caches_weights = megatron < (0, 21)
        self.mamba_has_inference_cache = megatron >= (0, 21)
        """Each mixer keeps fp32 room for its convolution, even in training."""
        self.delta_net_releases_early = megatron >= (0, 20)
        """Gated DeltaNet runs in stages, and each one's tensors go out of scope before the next."""
        self.indexer_works_in_chunks = megatron >= (0, 20)
        """Sparse attention's indexer scores some of the queries at a time, and works on those scores in place."""
        self.idle_indexer_is_frozen = megatron >= (0, 20)
        """Without a loss of its own, sparse attention's indexer gets no gradients and no optimizer state."""
        self.embedding_keeps_lookup = megatron >= (0, 21)
        """The lookup's result stays referenced while its transposed copy is reduce-scattered."""
        self.compiled_cross_entropy_gradient = megatron < (0, 21)
        """The native fusion compiles an indexed update, for which Inductor holds a second fp32 copy of the logits."""
        self.warms_up_what_runs = megatron >= (0, 21)
        """The warm-up runs an activation unfused where the model does, and takes in the native cross entropy."""
        self.latent_copied_before_projection = megatron >= (0, 21)
        """Latent attention makes its keys' latent contiguous itself, where TE used to."""
        self.mtp_releases_logits = megatron >= (0, 21)
        """A prediction depth's logits go as soon as its loss is known."""
        self.hybrid_keeps_own_hidden = megatron >= (0, 21)
        """A hybrid's main loss reads the decoder's output itself, and not its copy among MTP's depths."""
        self.expert_offloads_join = megatron >= (0, 21)
        """Where both of the experts' groups are offloaded, their inputs are released together, at the end."""
        self.fsdp_has_layer_buckets = megatron >= (0, 21)
        """Each layer has buckets of its own at every level of sharding, and not only where its weights are sharded."""
        self.fsdp_splits_by_row = megatron >= (0, 21)
        """Matrices whose rows differ in length get separate buckets, where one used to be padded to suit them all."""
        self.fsdp_reduces_lone_buckets_last = megatron >= (0, 21)
        """A bucket that no other rank shares is reduced with the last micro-batch only."""
        self.fsdp_caps_communication = megatron >= (0, 21)
        """FSDP holds at most a billion elements in flight, where it used to hold at least that many."""


def _cublas_workspace(job: Job, large: bool) -> int:
    """`:SIZE:COUNT` pairs in KiB."""
    default = ":4096:8" if large or job.settings.deterministic_mode else ":4096:2:16:8"
    numbers = [int(number) for number in (job.env.get("CUBLAS_WORKSPACE_CONFIG") or default).split(":")[1:]]
    return KIB * sum(size * count for size, count in zip(numbers[::2], numbers[1::2], strict=True))


def _attention_backend(job: Job, major: int, deterministic: bool, te: Version) -> str:
    settings, pads_heads, avoids_slow_kernel = job.settings, te >= (2, 17), te >= (2, 19)
    if settings.attention_backend in ("fused", "flash", "unfused"):
        return settings.attention_backend
    if settings.params_dtype == "fp32":
        return "unfused"
    if settings.softmax_type != "vanilla":
        # flash-attn has no sinks. cuDNN has no repeatable backward for them, and no window with dropout.
        return "unfused" if deterministic or (settings.window_size and settings.attention_dropout) else "fused"
    repeatable_dropout = major == 10 and deterministic and settings.attention_dropout
    if settings.multi_latent_attention and key_channels(settings) != settings.v_head_dim and not pads_heads:
        # flash-attn 2 needs keys and values of one width, and cuDNN on Ampere heads of up to 128.
        return "unfused" if repeatable_dropout or (major < 9 and key_channels(settings) > 128) else "fused"
    # TE prefers cuDNN from Hopper on. With dropout that has no window, and on Blackwell no repeatable backward.
    windowed_dropout = settings.window_size and settings.attention_dropout
    # On Blackwell it is slow for packed sequences with dropout, which later versions know.
    is_slow = avoids_slow_kernel and major == 10 and settings.packs_sequences and settings.attention_dropout
    return "flash" if major < 9 or repeatable_dropout or windowed_dropout or is_slow else "fused"


def key_channels(settings: Settings) -> int:
    latent = settings.qk_head_dim + settings.qk_pos_emb_head_dim
    return latent if settings.multi_latent_attention else settings.kv_channels
