# Two machines of four GPUs. On each, with its own number and the first machine's address:
# gradcomp launch --config_file examples/configs/accelerate_gpu.yaml --machine_rank 0 --main_process_ip HOST train.py
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
main_process_port: 29500
mixed_precision: bf16

gradient_compression: default
