SCHEMA: 1
WORLD_SIZE: 1
GPU: h100
ENV_VARS:
  NVTE_FUSED_ATTN: 1
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 512
  --num-attention-heads: 8
  --seq-length: 1024
  --max-position-embeddings: 1024
  --vocab-size: 8000
  --micro-batch-size: 2
  --global-batch-size: 8
  --bf16: true
VARIANTS:
  plain:
  pp2-fp16:
    WORLD_SIZE: 2
    GPU: a100
    MODEL_ARGS:
      --pipeline-model-parallel-size: 2
      --bf16: false
      --fp16: true
  unfused-tp2:
    WORLD_SIZE: 2
    ENV_VARS:
      NVTE_FUSED_ATTN: 0
    MODEL_ARGS:
      --attention-backend: unfused
      --tensor-model-parallel-size: 2
  experts:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --num-experts: 2
      --expert-model-parallel-size: 2
      --moe-grouped-gemm: true
      --moe-token-dispatcher-type: alltoall
      --disable-bias-linear: true
      --recompute-granularity: selective
      --recompute-modules: [moe_act, layernorm]
  # Megatron refuses this one, so the history also holds a case that could not be compared.
  refused:
    WORLD_SIZE: 3
    MODEL_ARGS:
      --tensor-model-parallel-size: 3
