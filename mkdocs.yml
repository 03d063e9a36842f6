site_name: gradcomp-lightning
strict: true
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
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            show_root_toc_entry: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - try.md
  - Frameworks:
      - lightning.md
      - accelerate.md
      - ddp.md
      - fsdp2.md
  - Guides:
      - methods.md
      - local-steps.md
      - checkpoints.md
      - scaling.md
      - elastic.md
      - processing.md
      - standalone.md
  - Reference:
      - configuration.md
      - api.md
      - benchmarks.md
      - recipes.md
      - architecture.md
      - kernels.md
