# GPT-2 XL.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 48
  --hidden-size: 1600
  --num-attention-heads: 25
  --seq-length: 1024
  --max-position-embeddings: 1024
  --tokenizer-type: NullTokenizer
  --vocab-size: 50257
  --bf16: true
  --micro-batch-size: 4
  --global-batch-size: 8
VARIANTS:
  dp8:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-distributed-optimizer: true
      --global-batch-size: 64
  pp2-vp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --pipeline-model-parallel-size: 2
      --num-layers-per-virtual-pipeline-stage: 12
      --global-batch-size: 16
