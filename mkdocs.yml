site_name: tfgradkit
theme: readthedocs
nav:
  - index.md
  - optimizers.md
  - saving.md
  - memory.md
  - clippers.md
  - schedules.md
  - statistics.md
  - diagnosis.md
  - jax.md
  - datasets.md
  - speed.md
  - switching.md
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
