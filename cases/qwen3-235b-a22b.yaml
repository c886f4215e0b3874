# Qwen3-235B-A22B at full depth.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 94
  --hidden-size: 4096
  --ffn-hidden-size: 12288
  --num-attention-heads: 64
  --group-query-attention: true
  --num-query-groups: 4
  --kv-channels: 128
  --qk-layernorm: true
  --vocab-size: 151936
  --num-experts: 128
  --moe-router-topk: 8
  --moe-ffn-hidden-size: 1536
  --moe-aux-loss-coeff: 0.001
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
  tp4-sp-ep64-etp1-pp2-dp64:
    WORLD_SIZE: 512
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --expert-model-parallel-size: 64
      --expert-tensor-parallel-size: 1
      --pipeline-model-parallel-size: 2
      --global-batch-size: 128
