# Llama 3 8B cut to 4 layers, swept over attention, the loss, recompute and context parallelism.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 4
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
  --global-batch-size: 2
VARIANTS:
  fused-b200:
    WORLD_SIZE: 1
    GPU: b200
    MODEL_ARGS:
      --attention-backend: fused
  flash:
    WORLD_SIZE: 1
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
      --no-rope-fusion: true
      --no-bias-swiglu-fusion: true
      --no-bias-dropout-fusion: true
      --no-gradient-accumulation-fusion: true
  local-tp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --transformer-impl: local
      --no-persist-layer-norm: true
      --no-rope-fusion: true
      --seq-length: 4096
      --tensor-model-parallel-size: 2
  native-loss-tp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --cross-entropy-loss-fusion: true
      --cross-entropy-fusion-impl: native
      --tensor-model-parallel-size: 2
  te-loss-tp2-sp:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --cross-entropy-loss-fusion: true
      --cross-entropy-fusion-impl: te
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
  cp2-p2p:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --context-parallel-size: 2
      --cp-comm-type: p2p
  cp2-a2a:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --context-parallel-size: 2
      --cp-comm-type: a2a
  cp2-all-gather:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --context-parallel-size: 2
      --cp-comm-type: all_gather
  tp2-sp-cp4-32k:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --context-parallel-size: 4
      --seq-length: 32768
      --max-position-embeddings: 32768
      --no-create-attention-mask-in-dataloader: true
      --use-distributed-optimizer: true
  recompute-uniform-tp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --recompute-granularity: full
      --recompute-method: uniform
      --recompute-num-layers: 2
      --distribute-saved-activations: true
      --tensor-model-parallel-size: 2
  recompute-block:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --recompute-granularity: full
      --recompute-method: block
      --recompute-num-layers: 3
  recompute-attention-mlp:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --recompute-granularity: selective
      --recompute-modules: core_attn mlp
