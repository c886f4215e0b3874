# Llama 3 8B at full depth, as it is usually trained.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 32
  --hidden-size: 4096
  --ffn-hidden-size: 14336
  --num-attention-heads: 32
  --group-query-attention: true
  --num-query-groups: 8
  --seq-length: 8192
  --max-position-embeddings: 8192
  --position-embedding-type: rope
  --rotary-base: 500000
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --vocab-size: 128256
  --bf16: true
  --micro-batch-size: 1
  --untie-embeddings-and-output-weights: true
  --use-distributed-optimizer: true
  --overlap-grad-reduce: true
  --overlap-param-gather: true
  --cross-entropy-loss-fusion: true
VARIANTS:
  tp2-sp-dp4:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --global-batch-size: 8
  pp4-dp2:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --pipeline-model-parallel-size: 4
      --global-batch-size: 12
  dp64-recompute:
    WORLD_SIZE: 64
    MODEL_ARGS:
      --recompute-granularity: full
      --recompute-method: uniform
      --recompute-num-layers: 1
      --global-batch-size: 128
