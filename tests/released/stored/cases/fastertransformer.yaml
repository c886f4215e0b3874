SYSTEM: fastertransformer
HF_CONFIG: {model_type: bloom, n_layer: 2, n_head: 8, hidden_size: 256, vocab_size: 1024}
MODEL_ARGS:
  --batch-size: 2
  --input-len: 48
  --output-len: 16
  --data-type: fp32
