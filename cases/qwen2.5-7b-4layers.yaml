# Qwen2.5 7B cut to 4 layers on 8 GPUs, swept over the optimizer and the gradient buffers.
SCHEMA: 1
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 3584
  --ffn-hidden-size: 18944
  --num-attention-heads: 28
  --group-query-attention: true
  --num-query-groups: 4
  --seq-length: 2048
  --max-position-embeddings: 32768
  --position-embedding-type: rope
  --rotary-base: 1000000
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --tokenizer-type: NullTokenizer
  --vocab-size: 152064
  --bf16: true
  --micro-batch-size: 1
  --untie-embeddings-and-output-weights: true
  --add-qkv-bias: true
  --use-distributed-optimizer: true
  --global-batch-size: 16
WORLD_SIZE: 8
VARIANTS:
  plain-adam:
    MODEL_ARGS:
      --use-distributed-optimizer: false
  plain-adam-bf16-grads:
    MODEL_ARGS:
      --use-distributed-optimizer: false
      --grad-reduce-in-bf16: true
  two-optimizers:
    MODEL_ARGS:
      --num-distributed-optimizer-instances: 2
  padded-buckets:
    MODEL_ARGS:
      --overlap-grad-reduce: true
      --overlap-param-gather: true
      --ddp-bucket-size: 100000000
      --ddp-pad-buckets-for-high-nccl-busbw: true
  distributed-fp16:
    MODEL_ARGS:
      --bf16: false
      --fp16: true
  precision-aware:
    MODEL_ARGS:
      --use-precision-aware-optimizer: true
      --main-grads-dtype: bf16
      --grad-reduce-in-bf16: true
  bf16-moments:
    MODEL_ARGS:
      --use-precision-aware-optimizer: true
      --exp-avg-dtype: bf16
      --exp-avg-sq-dtype: bf16
  fp16-optimizer-state:
    MODEL_ARGS:
      --use-precision-aware-optimizer: true
      --main-params-dtype: fp16
      --exp-avg-dtype: fp16
      --exp-avg-sq-dtype: fp16
