# What the first release, commit 92099e6, offered. Later releases may add to it, and may not take from it.
#
# A shape says what a JSON value or a Python object must have. A mapping names its keys or attributes. A list names what
# its items have between them. `int`, `float`, `str`, `bool`, `mapping`, `sequence` and `any` stand for a value of that
# type, so that a figure can be corrected. Anything else stands for itself.

shapes:
  module: &module {chunk: int, path: str, type: str, parameters: int, activation_bytes: int, forward_peak_bytes: int}
  totals: &totals
    rank: int
    stage: int
    parameters: int
    resident_bytes: int
    first_step_peak_bytes: int
    peak_bytes: int
    peak_at: {phase: str}
    at_peak: {weights: int, gradients: int, optimizer: int, activations: int, workspace: int}
  rank: &rank {<<: *totals, modules: [*module]}
  profile: &profile {schema: int, system: str, evidence: str, gpu: str, versions: mapping, ranks: sequence,
    unmodelled: sequence, warnings: sequence}
  estimate: &estimate
    <<: *profile
    system: megatron
    evidence: twin
    versions: {megatron: str, memtwin: str}
    ranks: [*rank]
  verdict: &verdict
    verdict: str
    capacity_bytes: int
    headroom_bytes: [int]
    ranks: [{rank: int, allocated_bytes: int, reserved_bytes: [int], outside_bytes: [int]}]
  layout: &layout {<<: *verdict, flags: [str], remove: sequence, peak_bytes: int, bubble: float}
  search: &search {schema: int, system: megatron, evidence: twin, gpu: h100, world_size: int, unmodelled: sequence}
  imported: &imported
    <<: *profile
    evidence: recorded
    name: str
    ranks: [{rank: int, stage: int, resident_bytes: int, first_step_peak_bytes: int, peak_bytes: int}]
    estimate: {<<: *estimate, ranks: [*totals]}
  calibration: &calibration
    system: str
    evidence: str
    gpu: str
    versions: mapping
    factors:
      - {module_type: any, quantity: str, factor: float, low: float, high: float, cases: int, error_before: float,
        error_after: float, verdict: proposed, probable_defect: bool}
  failure: &failure {rank: int, quantity: str, estimated: int, measured: int, tolerance: float}
  job: &job {MODEL_ARGS: mapping, WORLD_SIZE: any, GPU: str}
  record: &record
    name: str
    hash: str
    model: str
    parallel: str
    system: str
    evidence: str
    gpu: str
    versions: mapping
    figures: [str]
    estimated: [int]
    measured: [int]
    failures: sequence

# These and the tests' own command lines use every command and option. `status` is 0 unless given, `json` is the shape
# of what is printed, `prints` is part of it, and `writes` are files that appear. No probe can start in these tests, so
# status 3 shows that the options were taken.
commands:
  - {run: --version, prints: "memtwin "}
  - {run: -h, prints: estimate}
  - {run: estimate --help, prints: --world-size}
  - {run: no-such-command, status: 2}

  - run: estimate golden/model_config.yaml --json
    json: {<<: *estimate, gpu: h100, fit: {<<: *verdict, verdict: fits, savings: sequence}}
  - run: >-
      estimate golden/model_config.yaml --system megatron --world-size 4 --gpu A100 --gpu-memory 40
      --megatron-version 0.19 --vocab-size 9000 --rank 1 --rank 3 --json -- --pipeline-model-parallel-size 2
    json:
      gpu: a100
      versions: {megatron: "0.19"}
      ranks: [{rank: 1, stage: 0}, {rank: 3, stage: 1}]
      fit: {capacity_bytes: 42949672960}
  - run: estimate golden/model_config.yaml --vocab-size 128 --json -- --attention-backend unfused
    json: {ranks: [{peak_at: {module: str}}]}
  - {run: estimate golden/model_config.yaml --modules, prints: self_attention}
  - run: estimate llama3-8b --world-size 8 --gpu-memory 20 --json
    json:
      warnings: [str]
      fit:
        <<: *verdict
        verdict: does not fit
        fails_in: resident state
        savings: [{flags: [str], remove: sequence, saving_bytes: int, verdict: str}]
  - run: estimate golden/model_config.yaml --json -- --spec my_package my_spec
    json: {unmodelled: [--spec], fit: {verdict: unsure, as_modelled: fits}}
  - run: >-
      estimate mixtral-8x7b --world-size 8 --expert-imbalance 1.5 --gpu-memory 100 --json
      -- --num-layers 4 --expert-model-parallel-size 8 --moe-token-dispatcher-type alltoall --micro-batch-size 8
    json: {routing: {imbalance: 1.5, bytes_per_tenth: int, does_not_fit_at: float}}
  - run: estimate golden/model_config.yaml --calibration reports/calibration.json --json
    json: {<<: *estimate, raw_ranks: [*rank], calibration: *calibration}
  - run: >-
      estimate llama.json --system deepspeed --world-size 2 --json -- --deepspeed ds_config.json --seq-length 128
      --per-device-train-batch-size 2 --gradient-accumulation-steps 2 --bf16 --gradient-checkpointing
      --attn-implementation eager --vocab-size 2048 --deepspeed-version 0.18.9 --transformers-version 4.57.6
    json:
      <<: *profile
      system: deepspeed
      versions: {deepspeed: 0.18.9, transformers: 4.57.6, memtwin: str}
      ranks: [{<<: *rank, phase_peak_bytes: {sharding: int}}]
  - run: >-
      estimate llama.json --system deepspeed -- --deepspeed-config ds_config.json --seq-length 128
      --micro-batch-size 2 --fp16
  - run: >-
      estimate gpt2.json --system fastertransformer --json -- --tensor-para-size 2 --pipeline-para-size 2
      --batch-size 2 --beam-width 2 --input-len 48 --output-len 16 --data-type fp16 --int8-mode 1
      --shared-contexts-ratio 0 --vocab-size 2048 --max-seq-len 512 --tie-word-embeddings true
      --adapter-inter-size 64 --expert-num 2 --moe-layers 1 --sparse --return-cum-log-probs 2
    json:
      <<: *profile
      system: fastertransformer
      largest_batch: int
      ranks:
        - {rank: int, stage: int, parameters: int, resident_bytes: int, peak_bytes: int,
          at_peak: {weights: int, kv_cache: int, activations: int, workspace: int}}
  - {run: estimate, status: 2}
  - {run: estimate no-such-file.yaml, status: 2}
  - {run: estimate golden/model_config.yaml --no-such-option, status: 2}
  - {run: estimate golden/model_config.yaml -- --tensor-model-parallel-size 3, status: 2}

  - run: >-
      measure golden/model_config.yaml --probe trace --time-limit 30 --system megatron --world-size 2 --gpu h100
      --gpu-memory 40 --megatron-version 0.19 --vocab-size 9000 --expert-imbalance 1.5 --rank 1 --modules --json
      -- --num-experts 2 --disable-bias-linear
    status: 3
  - run: measure llama.json --system deepspeed --probe cpu -- --deepspeed ds_config.json --seq-length 128 --check-loss
    status: 3
  - {run: measure gpt2.json --system fastertransformer --probe cpu, status: 3}
  - {run: measure no-such-file.yaml --probe trace, status: 2}

  - run: >-
      fit llama.json --world-size 2 --gpu h100 --gpu-memory 40 --megatron-version 0.19 --vocab-size 9000
      --expert-imbalance 1 --json -- --seq-length 128
    json: {<<: *search, layouts: [*layout]}
  - run: fit llama.json --world-size 1 --gpu-memory 0.01 --json
    json: {<<: *search, layouts: sequence, nearest: {<<: *layout, fails_in: str}}
  - {run: fit llama.json, status: 2}

  - run: import train.log --json
    json: {<<: *imported, ranks: [{peak_bytes: 5347737600, reserved_peak_bytes: 6291456000}]}
  - run: >-
      import train.log --world-size 2 --gpu gh200 --megatron-version 0.19 --vocab-size 9000 --name mine
      --date 2026-03-12 --out new --json -- --micro-batch-size 1
    json: {name: mine, gpu: gh200, versions: {megatron: "0.19"}}
    writes: [new/history/*.zip]
  - run: import golden --world-size 2 --rank 0 --date 2026-03-12T10:00:00 --json
    json: {<<: *imported, runs: [*imported]}
  - {run: import no-such-file.log, status: 2}

  - {run: validate cases 'gpt2-124m-pp*' qwen3-0.6b --list --probe cuda, prints: gpt2-124m-pp2}
  - {run: validate no-such-case, status: 2}

  - {run: recompare --reports new, status: 2}

  - {run: gate, status: 1, writes: [reports/gate.md, reports/gate.xml]}
  - {run: gate 'small-p*n' small-experts --reports reports --baseline reports/baseline.json --evidence trace}
  - {run: gate --evidence cpu}
  - {run: gate --evidence recorded}
  - {run: gate --evidence cuda, status: 2}
  - {run: gate --accept --baseline accepted.json, writes: [accepted.json]}
  - {run: gate --baseline no-such-file.json, status: 2}

  - {run: calibrate --reports reports --out factors.json, writes: [factors.json]}
  - {run: calibrate --reports new, status: 2}

  - {run: dashboard --reports reports --baseline reports/baseline.json --out page.html, writes: [page.html]}
  - {run: dashboard --reports new, status: 2}

# `import --json` on the inputs that the tests build.
snapshot:
  <<: *profile
  name: str
  peak_by_module: mapping
  ranks: [{rank: 0, peak_bytes: int, reserved_peak_bytes: int}]
checkpoint:
  <<: *profile
  system: fastertransformer
  ranks: [{rank: int, stage: int, parameters: int, resident_bytes: int}]
out of memory: {ranks: [{out_of_memory_in_step: int}]}

# The JSON that the commands write, over runs with a failed check, another system and a case that was refused.
written:
  results.json:
    schema: int
    evidence: str
    started: str
    gpus: [str]
    versions: mapping
    tolerances: {peak: float, activations: float, resident: float, slack_bytes: int}
    passed: bool
    cases:
      - {name: str, seconds: float, parallel: str, job: *job, measured: *profile, estimate: *estimate}
      - {status: pass}
      - {status: fail, failures: [*failure]}
      - {status: error, error: str}
  run.json: {schema: int, started: str, evidence: str, memtwin: str, commit: str, measured_at: str, name: str,
    shard: {index: int, count: int, suite: str}}
  cases.json: [*record, {error: str, failures: [*failure]}]
  profiles/0.json: {job: *job, measured: *profile, estimate: *estimate}
  baseline.json: {schema: int, runs: [{started: str, evidence: str, commit: any, files: [str], cases: [*record]}]}
  calibration.json: {schema: int, calibrations: [*calibration]}

csv:
  checks.csv: [evidence, case, parallel, rank, stage, module_type, quantity, estimated, measured, difference, error,
    tolerance, negligible, passed, module, problem]
  module_types.csv: [evidence, module_type, cases, passed, parameters_exact, activation_error, activation_estimated,
    activation_measured, activation_case, forward_peak_error, forward_peak_estimated, forward_peak_measured,
    forward_peak_case]
  module_types_by_parallel.csv: [evidence, module_type, parallel, cases, passed, parameters_exact, activation_error,
    activation_estimated, activation_measured, activation_case, forward_peak_error, forward_peak_estimated,
    forward_peak_measured, forward_peak_case]
  parallel.csv: [evidence, parallel, cases, passed, parameters_exact, peak_error, peak_estimated, peak_measured,
    peak_case, first_step_peak_error, first_step_peak_estimated, first_step_peak_measured, first_step_peak_case,
    resident_error, resident_estimated, resident_measured, resident_case, activation_error, activation_estimated,
    activation_measured, activation_case, activation_module_type, forward_peak_error, forward_peak_estimated,
    forward_peak_measured, forward_peak_case]
  ranks.csv: [evidence, case, parallel, rank, stage, passed, parameters_exact, peak_error, peak_estimated,
    peak_measured, first_step_peak_error, first_step_peak_estimated, first_step_peak_measured, resident_error,
    resident_estimated, resident_measured, activation_error, activation_estimated, activation_measured,
    activation_module_type, forward_peak_error, forward_peak_estimated, forward_peak_measured]

python:
  names: [Job, MemtwinError, Profile, compare, estimate, load_job, measure]
  # Parameters in their order, and the defaults. `load_job` takes the keywords of the jobs below.
  signatures:
    load_job: {required: [], defaults: {source: null}}
    estimate: {required: [job], defaults: {ranks: null}}
    measure: {required: [job], defaults: {probe: auto, ranks: null, time_limit: 600}}
    compare: {required: [estimate, measured], defaults: {}}
  Job:
    flags: mapping
    env: mapping
    world_size: 16
    gpu: a100
    gpu_memory_bytes: 42949672960
    megatron_version: "0.21"
    micro_batches: 4
    layers: [[int]]
    unmodelled: sequence
    warnings: sequence
    parallel: {tensor: 2, context: 2, data: 2, pipeline: 2, virtual: 2, sequence: true, expert: 2, expert_tensor: 2,
      data_last: false, world_size: 16, expert_data: 2, stage_stride: 8}
    settings:
      num_layers: int
      hidden_size: int
      ffn_hidden_size: int
      num_attention_heads: int
      group_query_attention: bool
      num_query_groups: int
      kv_channels: int
      seq_length: int
      max_position_embeddings: int
      padded_vocab_size: int
      micro_batch_size: int
      global_batch_size: int
      transformer_impl: str
      position_embedding_type: str
      add_position_embedding: bool
      rotary_percent: float
      rotary_interleaved: bool
      untie_embeddings_and_output_weights: bool
      normalization: str
      layernorm_zero_centered_gamma: bool
      qk_layernorm: bool
      swiglu: bool
      squared_relu: bool
      add_bias_linear: bool
      add_qkv_bias: bool
      attention_dropout: float
      hidden_dropout: float
      attention_backend: str
      attention_softmax_in_fp32: bool
      apply_query_key_layer_scaling: bool
      create_attention_mask_in_dataloader: bool
      cp_comm_type: [str]
      deterministic_mode: bool
      window_size: any
      packs_sequences: bool
      multi_latent_attention: bool
      rope_type: any
      q_lora_rank: any
      kv_lora_rank: int
      qk_head_dim: int
      qk_pos_emb_head_dim: int
      v_head_dim: int
      mtp_num_layers: any
      mtp_stage: any
      num_experts: int
      moe_layer_freq: int
      moe_ffn_hidden_size: int
      moe_grouped_gemm: bool
      moe_shared_expert_intermediate_size: any
      moe_shared_expert_gate: bool
      moe_shared_expert_overlap: bool
      moe_router_topk: int
      moe_router_group_topk: any
      moe_router_pre_softmax: bool
      moe_router_score_function: str
      moe_router_dtype: any
      moe_router_enable_expert_bias: bool
      moe_router_fusion: bool
      moe_router_load_balancing_type: [str]
      moe_aux_loss_coeff: [float]
      moe_z_loss_coeff: any
      moe_token_dispatcher_type: str
      moe_flex_dispatcher_backend: str
      moe_permute_fusion: bool
      moe_expert_capacity_factor: any
      moe_pad_expert_input_to_capacity: bool
      enable_experimental: bool
      expert_imbalance: float
      apply_rope_fusion: bool
      bias_dropout_fusion: bool
      bias_gelu_fusion: bool
      bias_swiglu_fusion: bool
      masked_softmax_fusion: bool
      gradient_accumulation_fusion: bool
      cross_entropy_loss_fusion: bool
      cross_entropy_fusion_impl: str
      recompute_granularity: str
      recompute_method: any
      recompute_num_layers: any
      recompute_modules: [str]
      distribute_saved_activations: bool
      overlap_p2p_comm: bool
      overlap_p2p_comm_warmup_flush: bool
      microbatch_group_size_per_vp_stage: any
      defer_embedding_wgrad_compute: bool
      wgrad_deferral_limit: int
      tp_comm_overlap: bool
      overlap_moe_expert_parallel_comm: bool
      delay_wgrad_compute: bool
      use_transformer_engine_op_fuser: bool
      cpu_offloading_num_layers: int
      fine_grained_activation_offloading: bool
      offload_modules: any
      min_offloaded_tensor_size: int
      cuda_graph_impl: str
      cuda_graph_modules: sequence
      cuda_graph_warmup_steps: int
      params_dtype: str
      accumulate_allreduce_grads_in_fp32: bool
      use_distributed_optimizer: bool
      num_distributed_optimizer_instances: int
      use_precision_aware_optimizer: bool
      main_grads_dtype: str
      main_params_dtype: str
      exp_avg_dtype: str
      exp_avg_sq_dtype: str
      overlap_grad_reduce: bool
      overlap_param_gather: bool
      overlap_param_gather_with_optimizer_step: bool
      ddp_bucket_size: any
      ddp_num_buckets: any
      ddp_pad_buckets_for_high_nccl_busbw: bool
      clip_grad: float
      log_num_zeros_in_grad: bool
      optimizer: str
      use_layer_wise_distributed_optimizer: bool
      muon_nesterov: bool
      muon_tp_mode: str
      optimizer_cpu_offload: bool
      optimizer_offload_fraction: float
      use_megatron_fsdp: bool
      init_model_with_meta_device: bool
      data_parallel_sharding_strategy: str
      outer_dp_sharding_strategy: str
      fsdp_double_buffer: bool
      suggested_communication_unit_size: any
      megatron_fsdp_main_params_dtype: str
      megatron_fsdp_main_grads_dtype: str
      megatron_fsdp_grad_comm_dtype: str
      fp8: any
      fp8_recipe: str
      fp8_param_gather: bool
      keep_fp8_transpose_cache: bool
      fp4: any
      fp8_amax_history_len: int
      first_last_layers_bf16: bool
      num_layers_at_start_in_bf16: int
      num_layers_at_end_in_bf16: int
  # What the methods of that job's `parallel` say of rank 13.
  rank 13: {stage_of: 1, tensor_rank_of: 1, context_rank_of: 0, data_rank_of: 1, expert_data_rank_of: 1}
  job of another system: {system: str, gpu: a100, gpu_memory_bytes: 42949672960, world_size: 2, parallel: {tensor: 2},
    unmodelled: sequence, warnings: sequence}
  Profile:
    system: megatron
    evidence: str
    gpu: h100
    versions: mapping
    unmodelled: sequence
    warnings: sequence
    largest_batch: any
    ranks:
      - {<<: *rank, peak_at: {phase: str, module: any}, at_peak: mapping, phase_peak_bytes: any,
        reserved_peak_bytes: any, out_of_memory_in_step: any, micro_batches: any, peak_lines: any}
  Profile of a trace: {ranks: [{reserved_peak_bytes: int, micro_batches: int, peak_lines: [{line: str, bytes: int}]}]}
  comparison:
    evidence: trace
    passed: false
    failures: [{quantity: peak_bytes, passed: false}]
    checks:
      - {rank: int, quantity: str, estimated: int, measured: int, tolerance: float, module_type: str, module: str,
        problem: any, difference: int, error: float, negligible: bool, passed: bool, severity: any}

extras: [cuda, deepspeed, fastertransformer, trace]
nox sessions: [baseline, benchmarks, deepspeed, gate, lint, oldest, scripts, tests, validate]
gpus: [a100, h100, h200, gh200, b200, gb200]
megatron versions: ["0.13", "0.14", "0.15", "0.16", "0.17", "0.18", "0.19", "0.20", "0.21"]
models: [gpt2-124m, gpt2-1.5b, llama2-7b, llama2-13b, llama2-70b, llama3-8b, llama3-70b, llama3.1-405b, llama3.2-1b,
  llama3.2-3b, mistral-7b, mixtral-8x7b, mixtral-8x22b, qwen2.5-7b, qwen2.5-72b, qwen3-0.6b, qwen3-8b, qwen3-32b,
  qwen3-30b-a3b, qwen3-235b-a22b, deepseek-v2-lite, deepseek-v2, deepseek-v3]
cases: [deepseek-v2-lite-ep8-dp8, deepseek-v3-4layers-ep64-deepep-recompute,
  deepseek-v3-4layers-tp2-sp-ep64-hybridep-unfused-rope, deepseek-v3-4layers-ep32-pp3-vp2-mtp-stage,
  deepseek-v3-4layers-ep64-full-recompute, deepseek-v3-tp4-sp-ep128-etp1-pp2-dp256, deepspeed-llama-plan,
  deepspeed-llama-tied, deepspeed-llama-preset-eager, deepspeed-llama-uneven, deepspeed-llama-custom,
  deepspeed-llama-checkpointing, deepspeed-llama-zero1, deepspeed-llama-zero1-fp32-gradients, deepspeed-llama-zero2,
  deepspeed-llama-zero3, deepspeed-llama-zero3-alone, deepspeed-qwen2, deepspeed-qwen3, deepspeed-mixtral,
  deepspeed-bloom, fastertransformer-bloom, fastertransformer-bloom-own-head, fastertransformer-gpt2, gpt2-1.5b-dp8,
  gpt2-1.5b-pp2-vp2, gpt2-124m-bf16, gpt2-124m-fp16-dp4, gpt2-124m-fp32-unfused, gpt2-124m-flash-a100,
  gpt2-124m-unfused-tp2, gpt2-124m-no-fusions, gpt2-124m-tp4-sp-vocab-padding, gpt2-124m-pp2,
  gpt2-124m-unfused-recompute-attention, gpt2-124m-local, gpt2-124m-local-fp16-tp2, gpt2-124m-local-plain-softmax,
  llama3-70b-tp8-sp-pp4-vp5-dp16, llama3-70b-tp8-sp-cp2-pp2-dp16, llama3-8b-4layers-fused-b200, llama3-8b-4layers-flash,
  llama3-8b-4layers-unfused-tp2, llama3-8b-4layers-no-fusions, llama3-8b-4layers-local-tp2,
  llama3-8b-4layers-native-loss-tp2, llama3-8b-4layers-te-loss-tp2-sp, llama3-8b-4layers-cp2-p2p,
  llama3-8b-4layers-cp2-a2a, llama3-8b-4layers-cp2-all-gather, llama3-8b-4layers-tp2-sp-cp4-32k,
  llama3-8b-4layers-recompute-uniform-tp2, llama3-8b-4layers-recompute-block, llama3-8b-4layers-recompute-attention-mlp,
  llama3-8b-8layers-pp2-vp2, llama3-8b-8layers-pp4-vp2-no-p2p-overlap, llama3-8b-8layers-pp4-uneven,
  llama3-8b-8layers-pp2-embedding-loss-as-layers, llama3-8b-8layers-pp2-layout, llama3-8b-8layers-pp2-deferred-wgrad,
  llama3-8b-8layers-tp2-sp-pp2-deferral-limit, llama3-8b-8layers-pp2-vp2-recompute-block, llama3-8b-tp2-sp-dp4,
  llama3-8b-pp4-dp2, llama3-8b-dp64-recompute, llama3.2-1b-4layers-fsdp, llama3.2-1b-4layers-fsdp-optim-grads,
  llama3.2-1b-4layers-fsdp-optim, llama3.2-1b-4layers-fsdp-no-shard, llama3.2-1b-4layers-fsdp-hybrid,
  llama3.2-1b-4layers-muon, llama3.2-1b-4layers-muon-distributed, llama3.2-1b-4layers-sgd,
  llama3.2-1b-4layers-adam-fp8-moments, llama3.2-1b-4layers-optimizer-offload, mistral-7b-4layers-fp8-delayed,
  mistral-7b-4layers-fp8-current-tp2, mistral-7b-4layers-fp8-blockwise, mistral-7b-4layers-mxfp8,
  mistral-7b-4layers-nvfp4, mistral-7b-4layers-layer-offload, mistral-7b-4layers-tp2-overlap,
  mistral-7b-4layers-op-fuser, mistral-7b-4layers-te-graphs, mistral-7b-4layers-iteration-graph,
  mistral-7b-4layers-window, mistral-7b-4layers-packed, mixtral-8x22b-tp4-sp-ep8-pp2-dp16,
  mixtral-8x7b-2layers-ep4-allgather-sequential, mixtral-8x7b-2layers-tp2-sp-ep2-etp2,
  mixtral-8x7b-2layers-tp4-sp-cp2-ep8-etp1, mixtral-8x7b-2layers-ep4-padded-to-capacity,
  mixtral-8x7b-2layers-ep8-imbalance-dropping, mixtral-8x7b-2layers-ep8-sinkhorn-recompute-moe,
  mixtral-8x7b-ep8-pp2-dp32, nemotron4-15b-4layers-tp4-sp, qwen2.5-7b-4layers-plain-adam,
  qwen2.5-7b-4layers-plain-adam-bf16-grads, qwen2.5-7b-4layers-two-optimizers, qwen2.5-7b-4layers-padded-buckets,
  qwen2.5-7b-4layers-distributed-fp16, qwen2.5-7b-4layers-precision-aware, qwen2.5-7b-4layers-bf16-moments,
  qwen2.5-7b-4layers-fp16-optimizer-state, qwen2.5-7b-tp2-sp-dp4, qwen2.5-7b-tp4-sp-pp2, qwen3-0.6b-dp8,
  qwen3-0.6b-pp2-dp2, qwen3-235b-a22b-tp4-sp-ep64-etp1-pp2-dp64, qwen3-30b-a3b-2layers-fp8-blockwise,
  qwen3-30b-a3b-2layers-ep-overlap, qwen3-30b-a3b-2layers-ep-overlap-delayed-wgrad,
  qwen3-30b-a3b-2layers-fine-grained-offload, qwen3-30b-a3b-ep32-dp64, qwen3-8b-tp4-sp]
