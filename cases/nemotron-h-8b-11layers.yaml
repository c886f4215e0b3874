# The first 11 layers of Nemotron-H 8B: Mamba-2, attention and MLP layers under each kind of parallelism.
SCHEMA: 2
BASE: nemotron-h-8b
MODEL_ARGS:
  --num-layers: 11
  --global-batch-size: 4
VARIANTS:
  batch2:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --micro-batch-size: 2
  tp2-cp2-full-recompute:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --context-parallel-size: 2
      --seq-length: 32768
      --recompute-granularity: full
      --recompute-method: uniform
      --recompute-num-layers: 1
  pp2-vp2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --pipeline-model-parallel-size: 2
      --hybrid-layer-pattern: M-M|-M-|M*-|M-
