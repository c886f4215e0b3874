# GPT-2 small: learned positions, a tied head, LayerNorm, GELU, biases and dropout.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 12
  --hidden-size: 768
  --num-attention-heads: 12
  --seq-length: 1024
  --max-position-embeddings: 1024
  --tokenizer-type: NullTokenizer
  --vocab-size: 50257
  --bf16: true
  --micro-batch-size: 4
  --global-batch-size: 8
VARIANTS:
  bf16:
    WORLD_SIZE: 1
  fp16-dp4:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --bf16: false
      --fp16: true
      --global-batch-size: 32
  fp32-unfused:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --bf16: false
      --attention-backend: unfused
  flash-a100:
    WORLD_SIZE: 1
    GPU: a100
    MODEL_ARGS:
      --attention-backend: flash
  unfused-tp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --attention-backend: unfused
      --tensor-model-parallel-size: 2
  no-fusions:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --no-bias-gelu-fusion: true
      --no-bias-dropout-fusion: true
      --no-gradient-accumulation-fusion: true
  tp4-sp-vocab-padding:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --sequence-parallel: true
      --make-vocab-size-divisible-by: 1024
  pp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --pipeline-model-parallel-size: 2
      --global-batch-size: 16
  unfused-recompute-attention:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --attention-backend: unfused
      --recompute-granularity: selective
  local:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --transformer-impl: local
      --no-persist-layer-norm: true
  local-fp16-tp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --transformer-impl: local
      --no-persist-layer-norm: true
      --bf16: false
      --fp16: true
      --apply-query-key-layer-scaling: true
      --tensor-model-parallel-size: 2
  local-plain-softmax:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --transformer-impl: local
      --no-persist-layer-norm: true
      --no-masked-softmax-fusion: true
      --attention-softmax-in-fp32: true
      --no-gradient-accumulation-fusion: true
