# Two machines of eight GPUs, for examples/finetune_fsdp2.py, which shards the model inside each machine.
# On each, with its own number and the first machine's address:
# gradcomp launch --config_file examples/configs/fsdp2_gpu.yaml --machine_rank 0 --main_process_ip HOST examples/finetune_fsdp2.py
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
mixed_precision: bf16

gradient_compression: slow-link
