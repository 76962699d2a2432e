site_name: tfgradkit
theme: readthedocs
validation:
  anchors: warn
nav:
  - Guides:
      - index.md
      - spikes.md
      - tuning.md
      - fine-tuning.md
      - memory.md
      - devices.md
      - extending.md
      - switching.md
  - Reference:
      - optimizers.md
      - clippers.md
      - schedules.md
      - statistics.md
      - saving.md
      - jax.md
      - datasets.md
      - speed.md
      - reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            heading_level: 3
            docstring_options:
              warnings: false
