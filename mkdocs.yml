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
  - Tasks:
      - Get more accuracy: accuracy.md
      - Tune settings: tuning.md
      - Fine-tune: fine-tuning.md
      - Survive pre-emption: resume.md
      - Run for days: long-runs.md
      - Changing your mind: changing.md
      - What happened last night?: reading.md
      - Choose an optimizer: which-optimizer.md
      - Write a trainer: trainer.md
      - Use several devices: distribution.md
      - Other tuners, trackers and export: other-tools.md
      - Move from Addons and others: migration.md
  - Help:
      - Which one do I use?: choosing.md
      - Common errors: errors.md
  - The pieces:
      - Schedules: schedules.md
      - Callbacks: callbacks.md
      - Weight averaging: averaging.md
      - Callbacks with the rest of Keras: with-keras.md
      - Logging steps: logging.md
      - Data: data.md
      - Optimizers: optimizers.md
      - GANs: gan.md
      - Ensembles: ensemble.md
      - Stacking and calibration: calibration.md
      - Merging models: merging.md
      - Flags: flags.md
      - Range test and plots: plots.md
  - Reference:
      - API: api.md
      - Compatibility: compatibility.md
      - Performance: performance.md
      - The Resume folder: resume-format.md
      - Extending kerasx: extending.md
      - Architecture: architecture.md
