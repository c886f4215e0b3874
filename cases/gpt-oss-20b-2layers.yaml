# Two layers of gpt-oss-20b: attention sinks, a window on every other layer, and clamped experts with biases.
SCHEMA: 2
BASE: gpt-oss-20b
WORLD_SIZE: 8
MODEL_ARGS:
  --num-layers: 2
  --expert-model-parallel-size: 8
  --moe-grouped-gemm: true
