# Four layers of DeepSeek-V3 and its MTP layer: DeepEP, HybridEP, recompute and layouts.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 4
  --moe-layer-freq: "[0]+[1]*3"
  --hidden-size: 7168
  --ffn-hidden-size: 18432
  --num-attention-heads: 128
  --vocab-size: 129280
  --num-experts: 256
  --moe-router-topk: 8
  --moe-ffn-hidden-size: 2048
  --moe-shared-expert-intermediate-size: 2048
  --moe-router-score-function: sigmoid
  --moe-router-enable-expert-bias: true
  --moe-router-num-groups: 8
  --moe-router-group-topk: 4
  --moe-aux-loss-coeff: 0.0001
  --q-lora-rank: 1536
  --mtp-num-layers: 1
  --multi-latent-attention: true
  --kv-lora-rank: 512
  --qk-head-dim: 128
  --qk-pos-emb-head-dim: 64
  --v-head-dim: 128
  --qk-layernorm: true
  --moe-router-load-balancing-type: seq_aux_loss
  --moe-router-pre-softmax: true
  --moe-router-dtype: fp32
  --moe-permute-fusion: true
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --untie-embeddings-and-output-weights: true
  --tokenizer-type: NullTokenizer
  --bf16: true
  --micro-batch-size: 1
  --seq-length: 4096
  --max-position-embeddings: 4096
  --use-distributed-optimizer: true
  --sequence-parallel: true
  --no-create-attention-mask-in-dataloader: true
  --moe-grouped-gemm: true
  --moe-token-dispatcher-type: alltoall
VARIANTS:
  ep64-deepep-recompute:
    WORLD_SIZE: 64
    MODEL_ARGS:
      --expert-model-parallel-size: 64
      --global-batch-size: 128
      --moe-token-dispatcher-type: flex
      --moe-flex-dispatcher-backend: deepep
      --recompute-granularity: selective
      --recompute-modules: mla_up_proj moe_act layernorm shared_experts mlp
  tp2-sp-ep64-hybridep-unfused-rope:
    WORLD_SIZE: 64
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --expert-model-parallel-size: 64
      --expert-tensor-parallel-size: 1
      --global-batch-size: 64
      --moe-token-dispatcher-type: flex
      --moe-flex-dispatcher-backend: hybridep
      --no-rope-fusion: true
      --moe-shared-expert-gate: true
  ep32-pp3-vp2-mtp-stage:
    WORLD_SIZE: 96
    MODEL_ARGS:
      --expert-model-parallel-size: 32
      --pipeline-model-parallel-size: 3
      --global-batch-size: 96
      --pipeline-model-parallel-layout: "Et|t|t|t|m|L"
  ep64-full-recompute:
    WORLD_SIZE: 64
    MODEL_ARGS:
      --expert-model-parallel-size: 64
      --global-batch-size: 128
      --recompute-granularity: full
      --recompute-method: uniform
      --recompute-num-layers: 1
