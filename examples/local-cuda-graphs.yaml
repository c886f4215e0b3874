# Megatron's own CUDA graphs, which only a GPU can check: memtwin validate examples/local-cuda-graphs.yaml --probe cuda
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 4096
  --ffn-hidden-size: 14336
  --num-attention-heads: 32
  --group-query-attention: true
  --num-query-groups: 8
  --vocab-size: 32768
  --untie-embeddings-and-output-weights: true
  --global-batch-size: 8
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --bf16: true
  --micro-batch-size: 1
  --seq-length: 4096
  --max-position-embeddings: 4096
  --no-create-attention-mask-in-dataloader: true
  --cuda-graph-impl: local
  --te-rng-tracker: true
VARIANTS:
  dp4:
    WORLD_SIZE: 4
  pp2:
    WORLD_SIZE: 4
    MODEL_ARGS:
      --pipeline-model-parallel-size: 2
