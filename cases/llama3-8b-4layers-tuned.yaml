# Fine-tuning: LoRA and freezing on Llama 3 8B cut to 4 layers, and the phases around training.
SCHEMA: 2
BASE: llama3-8b
MODEL_ARGS:
  --num-layers: 4
  --seq-length: 4096
  --global-batch-size: 4
  --no-create-attention-mask-in-dataloader: true
VARIANTS:
  lora:
    WORLD_SIZE: 1
    MODEL_ARGS:
      --lora-rank: 32
      --global-batch-size: 2
  lora-tp2-sp-fp8:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --lora-rank: 32
      --lora-dropout: 0.05
      --tensor-model-parallel-size: 2
      --sequence-parallel: true
      --fp8-format: hybrid
      --fp8-recipe: tensorwise
  lora-pp2-recompute:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --lora-rank: 16
      --lora-target-modules: [linear_qkv, linear_proj]
      --pipeline-model-parallel-size: 2
      --recompute-granularity: full
      --recompute-method: uniform
      --recompute-num-layers: 1
  lora-experts-ep2:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --lora-rank: 32
      --lora-expert-adapters: each
      --num-experts: 8
      --moe-ffn-hidden-size: 2048
      --moe-grouped-gemm: true
      --moe-token-dispatcher-type: alltoall
      --expert-model-parallel-size: 2
  frozen-start:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --freeze-parameters: [embedding, decoder.layers.0, decoder.layers.1.mlp]
  resumed:
    WORLD_SIZE: 2
    MODEL_ARGS:
      --load: checkpoints
      --save: checkpoints
      --eval-iters: 10
      --use-precision-aware-optimizer: true
      --exp-avg-dtype: bf16
      --exp-avg-sq-dtype: bf16
