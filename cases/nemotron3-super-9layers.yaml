# The first 9 layers of Nemotron 3 Super: Mamba-2, latent experts, and MTP depths that share their layers.
SCHEMA: 2
BASE: nemotron3-super-120b-a12b
WORLD_SIZE: 64
MODEL_ARGS:
  --num-layers: 9
  --mtp-num-layers: 2
  --expert-model-parallel-size: 64
  --use-fused-weighted-squared-relu: true
  --moe-permute-fusion: true
