# A Llama small enough to train on a CPU, under DeepSpeed.
SYSTEM: deepspeed
WORLD_SIZE: 2
HF_CONFIG:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 256
  intermediate_size: 704
  num_attention_heads: 8
  num_key_value_heads: 4
  vocab_size: 1024
DS_CONFIG:
  bf16: {enabled: true}
  train_micro_batch_size_per_gpu: 2
  tensor_parallel: {autotp_size: 2}
MODEL_ARGS:
  --seq-length: 128
VARIANTS:
  plan:
    DS_CONFIG:
      bf16: {enabled: false}
    MODEL_ARGS:
      --check-loss: true
  tied:
    HF_CONFIG: {tie_word_embeddings: true}
  preset-eager:
    DS_CONFIG:
      tensor_parallel: {autotp_size: 2, preset_model: llama, tp_overlap_comm: true}
    MODEL_ARGS:
      --attn-implementation: eager
  uneven:
    HF_CONFIG: {hidden_size: 192, num_attention_heads: 6, num_key_value_heads: 3}
    DS_CONFIG:
      tensor_parallel: {autotp_size: 2, tp: {tp_grain_size: 128}}
  custom:
    DS_CONFIG:
      tensor_parallel:
        autotp_size: 2
        preset_model: llama
        partition_config:
          layer_specs:
            - {patterns: ['.*\.layers\.0\.mlp\.'], partition_type: skip}
  checkpointing:
    MODEL_ARGS:
      --gradient-checkpointing: true
  zero1:
    WORLD_SIZE: 8
    DS_CONFIG:
      zero_optimization: {stage: 1, reduce_bucket_size: auto}
  zero1-fp32-gradients:
    WORLD_SIZE: 8
    DS_CONFIG:
      zero_optimization: {stage: 1, reduce_bucket_size: auto}
      data_types: {grad_accum_dtype: fp32}
  zero2:
    WORLD_SIZE: 8
    DS_CONFIG:
      gradient_accumulation_steps: 4
      zero_optimization: {stage: 2, reduce_bucket_size: 5e6}
  zero3:
    WORLD_SIZE: 8
    DS_CONFIG:
      zero_optimization:
        stage: 3
        reduce_bucket_size: auto
        stage3_prefetch_bucket_size: auto
        stage3_param_persistence_threshold: auto
  zero3-alone:
    WORLD_SIZE: 8
    DS_CONFIG:
      tensor_parallel: {}
      zero_optimization:
        stage: 3
        reduce_bucket_size: auto
        stage3_prefetch_bucket_size: auto
        stage3_param_persistence_threshold: auto
        stage3_max_reuse_distance: 0
  zero2-default-buckets:
    WORLD_SIZE: 8
    HF_CONFIG: {tie_word_embeddings: true, vocab_size: 32768}
    DS_CONFIG:
      tensor_parallel: {}
      zero_optimization: {stage: 2}
  zero2-fp32-communication:
    WORLD_SIZE: 8
    DS_CONFIG:
      tensor_parallel: {}
      communication_data_type: fp32
      zero_optimization: {stage: 2, overlap_comm: true, round_robin_gradients: true, reduce_bucket_size: 5e6}
  zero2-offload:
    WORLD_SIZE: 8
    DS_CONFIG:
      tensor_parallel: {}
      train_micro_batch_size_per_gpu: auto
      gradient_accumulation_steps: 4
      optimizer: {type: AdamW, params: {lr: auto}}
      zero_optimization: {stage: 2, reduce_bucket_size: auto, offload_optimizer: {device: cpu}}
  zero3-offload:
    WORLD_SIZE: 8
    DS_CONFIG:
      tensor_parallel: {}
      zero_optimization:
        stage: 3
        reduce_bucket_size: auto
        stage3_prefetch_bucket_size: auto
        stage3_param_persistence_threshold: auto
        offload_optimizer: {device: cpu}
        offload_param: {device: cpu}
