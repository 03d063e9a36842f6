"""Names that stand for spec strings."""

PRESETS = {
    "default": "powersgd:bits=4",
    "fast-link": "topk:k=0.125,block_size=8,bits=2,local_steps=4",
    "slow-link": "topk:k=0.0625,block_size=16,bits=2,local_steps=8",
    "very-slow-link": "topk:k=0.0625,block_size=16,bits=2,local_steps=16",
    "auto": "default:auto=true",
}
