# Four layers of Llama 4 Scout: an L2 norm of queries and keys, a layer without RoPE, and experts weighted at the input.
SCHEMA: 2
BASE: llama4-scout
WORLD_SIZE: 16
MODEL_ARGS:
  --num-layers: 4
  --expert-model-parallel-size: 16
  --moe-grouped-gemm: true
