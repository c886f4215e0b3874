# Four layers of Llama 3.2 1B with a head of its own: Megatron-FSDP and the optimizers.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 2048
  --ffn-hidden-size: 8192
  --num-attention-heads: 32
  --group-query-attention: true
  --num-query-groups: 8
  --vocab-size: 128256
  --untie-embeddings-and-output-weights: true
  --global-batch-size: 16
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
VARIANTS:
  fsdp:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-megatron-fsdp: true
      --ckpt-format: fsdp_dtensor
      --megatron-fsdp-main-grads-dtype: fp32
      --data-parallel-sharding-strategy: optim_grads_params
  fsdp-optim-grads:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-megatron-fsdp: true
      --ckpt-format: fsdp_dtensor
      --megatron-fsdp-main-grads-dtype: fp32
      --data-parallel-sharding-strategy: optim_grads
  fsdp-optim:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-megatron-fsdp: true
      --ckpt-format: fsdp_dtensor
      --megatron-fsdp-main-grads-dtype: fp32
      --data-parallel-sharding-strategy: optim
  fsdp-no-shard:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-megatron-fsdp: true
      --ckpt-format: fsdp_dtensor
      --megatron-fsdp-main-grads-dtype: fp32
      --data-parallel-sharding-strategy: no_shard
  fsdp-hybrid:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-megatron-fsdp: true
      --ckpt-format: fsdp_dtensor
      --megatron-fsdp-main-grads-dtype: fp32
      --data-parallel-sharding-strategy: optim_grads_params
      --num-distributed-optimizer-instances: 2
      --outer-dp-sharding-strategy: optim
  muon:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --optimizer: muon
  muon-distributed:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --optimizer: muon
      --use-distributed-optimizer: true
  sgd:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --optimizer: sgd
  adam-fp8-moments:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-distributed-optimizer: true
      --use-precision-aware-optimizer: true
      --exp-avg-dtype: fp8
      --exp-avg-sq-dtype: fp8
  optimizer-offload:
    WORLD_SIZE: 8
    MODEL_ARGS:
      --use-distributed-optimizer: true
      --use-precision-aware-optimizer: true
      --optimizer-cpu-offload: true
