# Llama 3 70B at full depth, on 512 GPUs.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 80
  --hidden-size: 8192
  --ffn-hidden-size: 28672
  --num-attention-heads: 64
  --group-query-attention: true
  --num-query-groups: 8
  --seq-length: 8192
  --max-position-embeddings: 8192
  --position-embedding-type: rope
  --rotary-base: 500000
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --vocab-size: 128256
  --bf16: true
  --micro-batch-size: 1
  --untie-embeddings-and-output-weights: true
  --use-distributed-optimizer: true
  --overlap-grad-reduce: true
  --overlap-param-gather: true
  --cross-entropy-loss-fusion: true
  --sequence-parallel: true
VARIANTS:
  tp8-sp-pp4-vp5-dp16:
    WORLD_SIZE: 512
    MODEL_ARGS:
      --tensor-model-parallel-size: 8
      --pipeline-model-parallel-size: 4
      --num-layers-per-virtual-pipeline-stage: 4
      --global-batch-size: 128
  tp8-sp-cp2-pp2-dp16:
    WORLD_SIZE: 512
    MODEL_ARGS:
      --tensor-model-parallel-size: 8
      --context-parallel-size: 2
      --pipeline-model-parallel-size: 2
      --global-batch-size: 32
