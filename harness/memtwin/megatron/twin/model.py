"""The sizes of one rank's share of the model, derived once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from memtwin.megatron.job import Job, Parallel, Settings
from memtwin.megatron.twin.precision import Recipe
from memtwin.megatron.twin.routing import Experts, shares
from memtwin.megatron.twin.rules import Rules, key_channels

ITEM_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
FUSED_EXPERT_ALIGNMENT = 256


def _row_alignment(settings: Settings, rules: Rules, recipe: Recipe | None) -> int:
    always_pads = rules.fused_experts_always_pad and settings.moe_grouped_gemm
    if settings.use_transformer_engine_op_fuser and (recipe or always_pads):
        return FUSED_EXPERT_ALIGNMENT
    return recipe.alignment if recipe else 1


class Model(NamedTuple):
    job: Job
    settings: Settings
    parallel: Parallel
    rules: Rules
    context_rank: int
    uses_te: bool
    item: int
    """Bytes of a weight or an activation."""
    batch: int
    length: int
    """Positions of each sequence that this context rank holds."""
    tokens: int
    positions: int
    """Rows of RoPE's tables. Packed sequences need those of the longest document, taken as a whole sequence."""
    full_hidden: int
    """Bytes of all those tokens' hidden states."""
    hidden: int
    """Bytes of the hidden states between modules, which sequence parallelism splits."""
    heads: int
    groups: int
    """Key and value heads on this rank. Where tensor ranks outnumber them, several ranks share one."""
    shares_groups: bool
    qkv_width: int
    ffn_width: int
    fc1_width: int
    gating: int
    """How many times wider than its output the activation's input is."""
    fuses_activation: bool
    vocabulary: int
    learned_positions: bool
    rotary_width: int
    """Channels of a head that RoPE turns; 0 without it, and with latent attention, which has its own."""
    key_channels: int
    value_channels: int
    experts: Experts | None
    recipe: Recipe | None
    """How TE's linear layers quantize, if they do."""
    row_alignment: int
    """Of each expert's rows. Megatron pads them by the job's recipe, even in layers that are not quantized."""
    runs_in_nodes: bool
    """Expert-parallel overlap calls the parts of each layer itself."""
    recomputed: Sequence[str]
    """The modules of selective recompute."""
    is_in_op_fuser: bool = False

    @classmethod
    def of(cls, job: Job, context_rank: int) -> Self:
        settings, parallel = job.settings, job.parallel
        item, length = ITEM_BYTES[settings.params_dtype], settings.seq_length // parallel.context
        tokens = length * settings.micro_batch_size
        all_groups = (settings.group_query_attention and settings.num_query_groups) or settings.num_attention_heads
        ffn_width = settings.ffn_hidden_size // parallel.tensor
        gating = 2 if settings.swiglu or (settings.quick_geglu and not settings.squared_relu) else 1
        queries = settings.num_attention_heads * (2 if settings.attention_output_gate else 1)
        latent, packed = settings.multi_latent_attention, settings.packs_sequences
        rotates = settings.position_embedding_type in ("rope", "yarn", "mrope") and not latent
        selective = settings.recompute_granularity == "selective"
        # YaRN turns every channel.
        share = 1 if settings.position_embedding_type == "yarn" else min(settings.rotary_percent, 1)
        turned = int(settings.kv_channels * share)
        rules = Rules(job)
        recipe = Recipe.of(settings, rules.fp8_in_any_layout)
        alignment = _row_alignment(settings, rules, recipe)
        return cls(
            job=job,
            settings=settings,
            parallel=parallel,
            rules=rules,
            context_rank=context_rank,
            uses_te=settings.transformer_impl != "local",
            item=item,
            batch=1 if packed else settings.micro_batch_size,
            length=tokens if packed else length,
            positions=settings.seq_length if packed else length,
            tokens=tokens,
            full_hidden=tokens * settings.hidden_size * item,
            hidden=tokens // (parallel.tensor if parallel.sequence else 1) * settings.hidden_size * item,
            heads=settings.num_attention_heads // parallel.tensor,
            groups=max(all_groups // parallel.tensor, 1),
            shares_groups=all_groups < parallel.tensor,
            qkv_width=(queries + 2 * all_groups) * settings.kv_channels // parallel.tensor,
            ffn_width=ffn_width,
            fc1_width=ffn_width * gating,
            gating=gating,
            fuses_activation=settings.bias_swiglu_fusion if settings.swiglu else settings.bias_gelu_fusion,
            vocabulary=settings.padded_vocab_size // parallel.tensor,
            learned_positions=settings.position_embedding_type == "learned_absolute",
            rotary_width=turned + turned % 2 if rotates else 0,
            key_channels=key_channels(settings),
            value_channels=settings.v_head_dim if latent else settings.kv_channels,
            experts=Experts.of(settings, parallel, item, alignment) if settings.num_experts else None,
            recipe=recipe if settings.transformer_impl != "local" else None,
            row_alignment=alignment,
            runs_in_nodes=settings.overlap_moe_expert_parallel_comm,
            recomputed=settings.recompute_modules or ("core_attn",) if selective else (),
        )

    def with_settings(self, **changes: Any) -> Self:
        """For a module that Megatron builds from a changed copy of the config."""
        job = replace(self.job, settings=Settings(**vars(self.settings) | changes))
        return self.of(job, self.context_rank)._replace(recipe=self.recipe)

    def wide(self, width: int) -> int:
        """Bytes of an activation with `width` channels for every token."""
        return self.tokens * width * self.item

    @property
    def context(self) -> int:
        """Bytes of the attention core's output."""
        return self.wide(self.heads * self.value_channels)

    @property
    def tp_comm_overlap(self) -> bool:
        """TE has no overlap buffers for latent attention's layers, and on meeting one Megatron turns overlap off."""
        return self.settings.tp_comm_overlap and self.uses_te and not self.settings.multi_latent_attention

    @property
    def requantizes(self) -> bool:
        """Whether quantizing an input again in backward gives the same result, which under delayed scaling it won't."""
        return self.recipe is not None and self.recipe.name != "delayed"

    @property
    def padded_splits(self) -> Sequence[int]:
        """Each local expert's rows, as its matrix products want them."""
        assert self.experts
        experts, settings, multiple = (
            self.experts,
            self.settings,
            self.row_alignment,
        )
        splits = [-(-split // multiple) * multiple for split in experts.splits]
        if (factor := settings.moe_expert_rank_capacity_factor) is not None:
            # The rank's tensors then have a fixed number of rows. What the stash keeps of them is its size's share.
            if settings.moe_paged_stash:
                factor = max(abs(settings.moe_paged_stash_buffer_size_factor_cuda), 1)
            rows = -(-int(experts.tokens * self.parallel.expert_tensor * experts.topk * factor) // multiple)
            splits = [multiple * share for share in shares(rows, experts.local)]
        return splits

    @property
    def in_op_fuser(self) -> Self:
        recipe = self.recipe and self.recipe._replace(caches_weights=False, saves_both_copies=False)
        return self._replace(recipe=recipe, is_in_op_fuser=True)

    @property
    def checkpoint_ranks(self) -> int:
        """The ranks that a checkpoint's saved input is split over; 0 where it stays whole."""
        return self.parallel.tensor if self.settings.distribute_saved_activations else 0
