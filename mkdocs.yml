site_name: kerasx
theme: readthedocs
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              warn_unknown_params: false
            filters: ["!^_", "!^on_", "!_config$"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_source: false
nav:
  - Start: index.md
  - A better model:
      - accuracy.md
      - tuning.md
      - schedules.md
      - optimizers.md
      - fine-tuning.md
  - Long runs:
      - resume.md
      - divergence.md
      - changing.md
      - reading.md
  - Several models:
      - ensemble.md
      - merging.md
      - trainer.md
      - gan.md
  - Your set-up:
      - distribution.md
      - flags.md
      - tools.md
      - migration.md
      - extending.md
  - Reference:
      - limits.md
      - performance.md
      - api.md
  - For contributors:
      - architecture.md
      - formats.md
