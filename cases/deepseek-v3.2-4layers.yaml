# Four layers of DeepSeek-V3.2: sparse attention and its indexer, on Megatron's path without fused kernels.
SCHEMA: 2
BASE: deepseek-v3.2
WORLD_SIZE: 64
MODEL_ARGS:
  --num-layers: 4
  --tensor-model-parallel-size: 4
  --expert-model-parallel-size: 64
  --expert-tensor-parallel-size: 1
  --moe-grouped-gemm: true
