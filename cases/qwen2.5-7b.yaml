# Qwen2.5 7B at full depth: biases on the QKV projection only.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 28
  --hidden-size: 3584
  --ffn-hidden-size: 18944
  --num-attention-heads: 28
  --group-query-attention: true
  --num-query-groups: 4
  --seq-length: 4096
  --max-position-embeddings: 32768
  --position-embedding-type: rope
  --rotary-base: 1000000
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --vocab-size: 152064
  --bf16: true
  --micro-batch-size: 1
  --untie-embeddings-and-output-weights: true
  --add-qkv-bias: true
  --use-distributed-optimizer: true
VARIANTS:
  tp2-sp-dp4:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --global-batch-size: 8
  tp4-sp-pp2:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --sequence-parallel: true
      --pipeline-model-parallel-size: 2
      --global-batch-size: 4
