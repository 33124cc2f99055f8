site_name: fsbench manual
site_dir: site/manual
use_directory_urls: false
strict: true
validation:
  anchors: warn
theme:
  name: mkdocs
  color_mode: auto
  # The theme would load it from the network. Pygments colours the code instead.
  highlightjs: false
hooks: [docs/hooks.py]
extra_css: [manual.css]
exclude_docs: hooks.py
markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: monokai}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {heading_level: 3, members_order: source, show_root_heading: true, show_root_full_path: false, show_source: false}
nav:
  - Leaderboard: https://leaderboard.invalid/index.html
  - Start: [index.md, tutorial.md, own-data.md, findings.md]
  - Commands: [running.md, tuning.md, saving.md, sweeps.md, curves.md, leaderboard.md, suites.md, studies.md, scale.md]
  - Methods and tasks: [methods.md, tasks.md, data.md, proteins.md, mixer.md, tfds.md, replication.md]
  - Extending: [plugins.md, models.md, development.md]
  - Kernels: [kernel.md, analytic-kernel.md, neural-tangents.md]
  - Reference: [api.md, records.md, limits.md, performance.md, gpu.md]
