# DeepSeek-V2-Lite at full depth: latent attention without a query rank.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 27
  --moe-layer-freq: "[0]+[1]*26"
  --hidden-size: 2048
  --ffn-hidden-size: 10944
  --num-attention-heads: 16
  --vocab-size: 102400
  --num-experts: 64
  --moe-router-topk: 6
  --moe-ffn-hidden-size: 1408
  --moe-shared-expert-intermediate-size: 2816
  --moe-aux-loss-coeff: 0.001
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
  ep8-dp8:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --expert-model-parallel-size: 8
      --global-batch-size: 16
      --moe-shared-expert-overlap: true
