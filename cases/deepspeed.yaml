# The other families whose activations the DeepSpeed twin models, small enough to train on a CPU.
SYSTEM: deepspeed
WORLD_SIZE: 2
HF_CONFIG:
  num_hidden_layers: 2
  hidden_size: 256
  num_attention_heads: 8
  vocab_size: 1024
DS_CONFIG:
  bf16: {enabled: true}
  train_micro_batch_size_per_gpu: 2
MODEL_ARGS:
  --seq-length: 128
VARIANTS:
  qwen2:
    WORLD_SIZE: 4
    HF_CONFIG: {model_type: qwen2, num_key_value_heads: 2, intermediate_size: 704}
    DS_CONFIG:
      tensor_parallel: {autotp_size: 2, preset_model: qwen2}
      zero_optimization: {stage: 2, reduce_bucket_size: auto}
  qwen3:
    HF_CONFIG: {model_type: qwen3, num_key_value_heads: 4, head_dim: 32, intermediate_size: 704}
    DS_CONFIG:
      tensor_parallel: {autotp_size: 2}
  mixtral:
    HF_CONFIG: {model_type: mixtral, num_key_value_heads: 4, intermediate_size: 384, num_local_experts: 4}
    DS_CONFIG:
      bf16: {enabled: false}
      tensor_parallel: {autotp_size: 2, preset_model: mixtral}
    MODEL_ARGS:
      --check-loss: true
  bloom:
    HF_CONFIG: {model_type: bloom}
    DS_CONFIG:
      tensor_parallel: {autotp_size: 2, preset_model: bloom}
  gpt2:
    HF_CONFIG: {model_type: gpt2}
    DS_CONFIG:
      optimizer: {type: AdamW, params: {lr: auto}}
  falcon:
    HF_CONFIG: {model_type: falcon, new_decoder_architecture: true, num_kv_heads: 2}
    DS_CONFIG:
      zero_optimization: {stage: 2, reduce_bucket_size: auto}
