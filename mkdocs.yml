site_name: ckptstructs
theme: readthedocs
nav:
  - index.md
  - containers.md
  - saving.md
  - new-models.md
  - training.md
  - torch.md
  - jax.md
  - many.md
  - other-files.md
  - porting.md
  - old-checkpoints.md
  - recipes.md
  - tools.md
  - stacks.md
  - format.md
  - performance.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
