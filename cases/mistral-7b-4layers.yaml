# Four layers of Mistral 7B: low precision, offload, overlap, CUDA graphs, windows and packing.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 4096
  --ffn-hidden-size: 14336
  --num-attention-heads: 32
  --group-query-attention: true
  --num-query-groups: 8
  --vocab-size: 32768
  --untie-embeddings-and-output-weights: true
  --global-batch-size: 8
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --bf16: true
  --micro-batch-size: 1
  --seq-length: 4096
  --max-position-embeddings: 4096
  --no-create-attention-mask-in-dataloader: true
VARIANTS:
  fp8-delayed:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --fp8-format: hybrid
      --fp8-recipe: delayed
      --use-distributed-optimizer: true
      --fp8-param-gather: true
  fp8-current-tp2:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --fp8-format: hybrid
      --fp8-recipe: tensorwise
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --first-last-layers-bf16: true
  fp8-blockwise:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --fp8-format: hybrid
      --fp8-recipe: blockwise
  mxfp8:
    WORLD_SIZE: 4
    GPU: b200
    MODEL_ARGS:
      --fp8-format: hybrid
      --fp8-recipe: mxfp8
      --use-distributed-optimizer: true
      --fp8-param-gather: true
      --reuse-grad-buf-for-mxfp8-param-ag: true
  nvfp4:
    WORLD_SIZE: 4
    GPU: b200
    MODEL_ARGS:
      --fp4-format: e2m1
  layer-offload:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --cpu-offloading-num-layers: 2
  tp2-overlap:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --tp-comm-overlap: true
  op-fuser:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --use-transformer-engine-op-fuser: true
  te-graphs:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --cuda-graph-impl: transformer_engine
      --cuda-graph-scope: attn
      --cuda-graph-warmup-steps: 0
      --te-rng-tracker: true
  iteration-graph:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --cuda-graph-impl: full_iteration
      --te-rng-tracker: true
      --no-check-for-nan-in-loss-and-grad: true
  window:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --window-size: 1024,0
  packed:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --sft: true
