# trainer = hydra.utils.instantiate(config.trainer)
trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  devices: 2
  max_steps: 200
  strategy:
    _target_: gradcomp_lightning.CompressedDDPStrategy
    config:
      method: topk
      k: 1e-2
  callbacks:
    - _target_: gradcomp_lightning.GradientProcessingCallback
      clipping:
        target_percentile: 0.95
