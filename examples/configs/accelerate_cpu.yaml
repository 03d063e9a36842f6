# Two CPU ranks. gradcomp launch --config_file examples/configs/accelerate_cpu.yaml examples/finetune_accelerate.py
distributed_type: MULTI_CPU
num_processes: 2
mixed_precision: 'no'

gradient_compression:
  method: topk
  k: 0.01
  warmup_steps: 1

gradient_processing:
  clipping:
    target_percentile: 0.95
