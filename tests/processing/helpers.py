import torch

from gradcomp_lightning.processing import GradientProcessor

SHAPES = [(5, 4), (7,), (), (3, 2, 2, 2), (1, 6), (0, 3)]
STAGES = {
    "centralization": True,
    "standardization": True,
    "smoothing": {"decay": 0.8},
    "preconditioning": {"update_frequency": 3, "max_condition_number": 4},
    "clipping": {"adaptation_rate": 0.3, "history_window": 8},
    "noise": {"decay": 0.9},
}


def gradients_at(step, shapes=SHAPES, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    return [(torch.randn(shape, generator=generator) + 0.5).to(device) for shape in shapes]


def processed(processor, gradients):
    if not isinstance(processor, GradientProcessor):
        processor = GradientProcessor(processor)
    gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
    processor.process_gradients(gradients)
    return gradients
