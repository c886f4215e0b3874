# Two layers of Qwen3-30B-A3B: FP8 experts, expert overlap and fine-grained offload.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 2048
  --ffn-hidden-size: 6144
  --num-attention-heads: 32
  --group-query-attention: true
  --num-query-groups: 4
  --kv-channels: 128
  --qk-layernorm: true
  --vocab-size: 151936
  --num-experts: 128
  --moe-router-topk: 8
  --moe-ffn-hidden-size: 768
  --moe-aux-loss-coeff: 0.001
  --moe-router-dtype: fp32
  --moe-permute-fusion: true
  --moe-grouped-gemm: true
  --moe-token-dispatcher-type: alltoall
  --expert-model-parallel-size: 16
  --untie-embeddings-and-output-weights: true
  --global-batch-size: 32
  --use-distributed-optimizer: true
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --bf16: true
  --micro-batch-size: 1
  --seq-length: 4096
  --max-position-embeddings: 4096
  --no-create-attention-mask-in-dataloader: true
VARIANTS:
  fp8-blockwise:
    WORLD_SIZE: 16
    MODEL_ARGS:
      --fp8-format: hybrid
      --fp8-recipe: blockwise
  ep-overlap:
    WORLD_SIZE: 16
    MODEL_ARGS:
      --overlap-moe-expert-parallel-comm: true
  ep-overlap-delayed-wgrad:
    WORLD_SIZE: 16
    MODEL_ARGS:
      --overlap-moe-expert-parallel-comm: true
      --delay-wgrad-compute: true
  fine-grained-offload:
    WORLD_SIZE: 16
    MODEL_ARGS:
      --fine-grained-activation-offloading: true
      --offload-modules: core_attn attn_proj expert_fc1 moe_act
