site_name: pstrat
site_description: Bayesian principal stratification with BART or GLM components
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Start:
      - index.md
      - install.md
      - recipes.md
      - choosing.md
  - Guide:
      - input.md
      - analysis.md
      - missing.md
      - decisions.md
      - deaths.md
      - compliers.md
      - survival.md
      - doses.md
      - paper.md
      - extensions.md
      - comparators.md
      - instruments.md
      - doubly-robust.md
      - simulation.md
  - Notebooks:
      - examples/first_trial.md
      - examples/observational_study.md
      - examples/targeting.md
      - examples/deaths.md
      - examples/survival.md
      - examples/paper.md
      - examples/diagnostics.md
      - examples/bart_glm_2sls.md
      - examples/double_robustness.md
      - examples/extending.md
  - Reference:
      - models.md
      - accuracy.md
      - speed.md
      - switching.md
      - format.md
      - api.md

hooks:
  - scripts/site/notebooks.py

extra_css:
  - examples/notebooks.css

watch:
  - examples

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - codehilite:
      guess_lang: false
      noclasses: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "!^plan$", "!^arguments$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
