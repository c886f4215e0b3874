# Llama 3 8B cut to 8 layers, swept over pipeline schedules and layouts.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 8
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
  --pipeline-model-parallel-size: 2
  --global-batch-size: 4
VARIANTS:
  pp2-vp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --num-layers-per-virtual-pipeline-stage: 2
  pp4-vp2-no-p2p-overlap:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --pipeline-model-parallel-size: 4
      --num-virtual-stages-per-pipeline-rank: 2
      --no-overlap-p2p-communication: true
      --global-batch-size: 8
  pp4-uneven:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --pipeline-model-parallel-size: 4
      --decoder-first-pipeline-num-layers: 1
      --decoder-last-pipeline-num-layers: 1
      --global-batch-size: 8
  pp2-embedding-loss-as-layers:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --account-for-embedding-in-pipeline-split: true
      --account-for-loss-in-pipeline-split: true
  pp2-layout:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --pipeline-model-parallel-layout: Et|t*4|ttt|L
  pp2-deferred-wgrad:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --defer-embedding-wgrad-compute: true
  tp2-sp-pp2-deferral-limit:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --defer-embedding-wgrad-compute: true
      --wgrad-deferral-limit: 2
  pp2-vp2-recompute-block:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --num-layers-per-virtual-pipeline-stage: 2
      --recompute-granularity: full
      --recompute-method: block
      --recompute-num-layers: 1
