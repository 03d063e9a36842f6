"""Names that stand for spec strings."""

PRESETS = {
    "default": "powersgd:bits=4",
    "fast-link": "quantization:bits=4,local_steps=4",
    "slow-link": "signsgd:local_steps=6",
    "very-slow-link": "topk:k=0.0625,block_size=16,bits=2,local_steps=8",
    "auto": "default:auto=true",
}
