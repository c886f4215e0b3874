# Nemotron-4 15B cut to 4 layers: squared ReLU, RoPE on half of each head, zero-centred LayerNorm.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 6144
  --ffn-hidden-size: 24576
  --num-attention-heads: 48
  --group-query-attention: true
  --num-query-groups: 8
  --seq-length: 4096
  --max-position-embeddings: 4096
  --position-embedding-type: rope
  --rotary-percent: 0.5
  --apply-layernorm-1p: true
  --squared-relu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --vocab-size: 256000
  --untie-embeddings-and-output-weights: true
  --bf16: true
  --micro-batch-size: 1
  --global-batch-size: 2
VARIANTS:
  tp4-sp:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --sequence-parallel: true
