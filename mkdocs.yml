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
            filters: ["!^_", "!^on_", "!_config$", "!_state$"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_source: false
nav:
  - Start: index.md
  - Schedules: schedules.md
  - Callbacks: callbacks.md
  - Logging steps: logging.md
  - Data: data.md
  - Optimizers: optimizers.md
  - Which optimizer: which-optimizer.md
  - Distribution: distribution.md
  - Several networks: trainer.md
  - GANs: gan.md
  - Ensembles: ensemble.md
  - Stacking and calibration: calibration.md
  - Merging models: merging.md
  - Resuming: resume.md
  - Long runs: long-runs.md
  - Fine-tuning: fine-tuning.md
  - Flags: flags.md
  - Range test and plots: plots.md
  - Compatibility: compatibility.md
  - Performance: performance.md
  - Coming from elsewhere: migration.md
  - Architecture: architecture.md
  - API reference: api.md
