# python examples/lightning_cli.py fit --config examples/configs/lightning_cli.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_steps: 200
  log_every_n_steps: 10
  default_root_dir: runs
  strategy:
    class_path: gradcomp_lightning.CompressedDDPStrategy
    init_args:
      config:
        method: topk
        k: 1e-2
  callbacks:
    - class_path: gradcomp_lightning.GradientProcessingCallback
      init_args:
        clipping: true
