# Qwen3 0.6B: QK norm, a tied head, and heads wider than the hidden size divided among them.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 28
  --hidden-size: 1024
  --ffn-hidden-size: 3072
  --num-attention-heads: 16
  --group-query-attention: true
  --num-query-groups: 8
  --seq-length: 4096
  --max-position-embeddings: 40960
  --position-embedding-type: rope
  --rotary-base: 1000000
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --vocab-size: 151936
  --bf16: true
  --micro-batch-size: 1
  --kv-channels: 128
  --qk-layernorm: true
VARIANTS:
  dp8:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --global-batch-size: 16
  pp2-dp2:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --pipeline-model-parallel-size: 2
      --use-distributed-optimizer: true
      --global-batch-size: 6
