# Two dense layers of DeepSeek-V3.2: sparse attention and its indexer, on Megatron's path without fused kernels.
SCHEMA: 2
BASE: deepseek-v3.2
WORLD_SIZE: 4
MODEL_ARGS:
  --num-layers: 2
  --num-experts: false
  --tensor-model-parallel-size: 4
