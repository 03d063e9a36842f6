site_name: gradcomp-lightning
site_description: Gradient compression and DiLoCo for PyTorch Lightning, Accelerate, DDP and FSDP2 (HSDP)
strict: true
use_directory_urls: false # So that the links work on a disk too.
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            extensions: [docs/site_docstrings.py]
            docstring_section_style: list
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - try.md
      - local-steps.md
      - troubleshooting.md
  - Frameworks:
      - lightning.md
      - accelerate.md
      - ddp.md
      - fsdp2.md
  - Guides:
      - methods.md
      - health.md
      - training.md
      - checkpoints.md
      - scaling.md
      - elastic.md
      - processing.md
      - standalone.md
      - extending.md
  - Reference:
      - configuration.md
      - support.md
      - terms.md
      - api.md
      - benchmarks.md
      - recipes.md
  - For contributors:
      - architecture.md
      - design.md
      - formats.md
      - kernels.md
