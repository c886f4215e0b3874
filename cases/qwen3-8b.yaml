# Qwen3 8B at full depth: QK norm.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 36
  --hidden-size: 4096
  --ffn-hidden-size: 12288
  --num-attention-heads: 32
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
  --untie-embeddings-and-output-weights: true
  --qk-layernorm: true
  --use-distributed-optimizer: true
  --tensor-model-parallel-size: 4
  --sequence-parallel: true
VARIANTS:
  tp4-sp:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --global-batch-size: 2
