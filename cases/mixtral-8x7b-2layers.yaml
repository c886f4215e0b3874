# Two layers of Mixtral 8x7B: dispatchers, capacity, imbalance and the ways to split experts.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 4096
  --ffn-hidden-size: 14336
  --num-attention-heads: 32
  --group-query-attention: true
  --num-query-groups: 8
  --vocab-size: 32000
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
  ep4-allgather-sequential:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --expert-model-parallel-size: 4
      --global-batch-size: 16
      --moe-token-dispatcher-type: allgather
      --moe-grouped-gemm: false
      --no-moe-grouped-gemm: true
  tp2-sp-ep2-etp2:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --tensor-model-parallel-size: 2
      --expert-model-parallel-size: 2
      --global-batch-size: 8
      --moe-router-dtype: fp32
  tp4-sp-cp2-ep8-etp1:
    WORLD_SIZE: 16
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --context-parallel-size: 2
      --expert-model-parallel-size: 8
      --expert-tensor-parallel-size: 1
      --global-batch-size: 4
      --moe-permute-fusion: true
  ep4-padded-to-capacity:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --expert-model-parallel-size: 4
      --global-batch-size: 16
      --moe-expert-capacity-factor: 1.25
      --moe-pad-expert-input-to-capacity: true
  ep8-imbalance-dropping:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --expert-model-parallel-size: 8
      --global-batch-size: 16
      --expert-imbalance: 2
      --moe-expert-capacity-factor: 1.5
  ep8-sinkhorn-recompute-moe:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --expert-model-parallel-size: 8
      --global-batch-size: 16
      --moe-router-load-balancing-type: sinkhorn
      --moe-aux-loss-coeff: 0.0
      --recompute-granularity: selective
      --recompute-modules: moe
