# Mixtral 8x22B at full depth.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 56
  --hidden-size: 6144
  --ffn-hidden-size: 16384
  --num-attention-heads: 48
  --group-query-attention: true
  --num-query-groups: 8
  --vocab-size: 32768
  --num-experts: 8
  --moe-router-topk: 2
  --moe-aux-loss-coeff: 0.01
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
  tp4-sp-ep8-pp2-dp16:
    WORLD_SIZE: 128
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --expert-model-parallel-size: 8
      --pipeline-model-parallel-size: 2
      --global-batch-size: 32
