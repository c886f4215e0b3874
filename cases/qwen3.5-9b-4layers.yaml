# Four layers of Qwen3.5 9B: three of Gated DeltaNet, and one of attention with an output gate.
SCHEMA: 2
BASE: qwen3.5-9b
MODEL_ARGS:
  --num-layers: 4
VARIANTS:
  batch2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --micro-batch-size: 2
  tp2-cp2:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --context-parallel-size: 2
      --seq-length: 16384
