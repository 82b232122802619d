site_name: Tilewright
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a folder, though without search
hooks: [scripts/manual.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: material
  font: false  # its fonts would come from Google
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list

nav:
  - Home: README.md
  - Start:
      - docs/README.md
      - docs/tutorial.md
      - docs/production.md
      - examples/README.md
  - Bring your work in:
      - docs/models.md
      - docs/low-precision.md
      - docs/numpy.md
      - docs/expressions.md
      - docs/loops.md
      - docs/from-tvm.md
  - Tune it:
      - docs/search.md
      - docs/bench.md
      - docs/devices.md
      - docs/gpu.md
  - Keep it tuned:
      - docs/nightly.md
      - docs/report.md
      - docs/sql.md
      - docs/store.md
      - deploy/README.md
  - Ship it:
      - docs/kernels.md
      - docs/export.md
  - Steer the search:
      - docs/schedules.md
      - docs/templates.md
      - docs/extending.md
  - Reference:
      - docs/cli.md
      - Python:
          - docs/api.md
          - docs/api/tilewright.md
          - docs/api/tilewright.ops.md
          - docs/api/tilewright.search.md
          - docs/api/tilewright.measure.md
          - docs/api/tilewright.template.md
          - docs/api/tilewright.analysis.md
          - docs/api/tilewright.viz.md
          - docs/api/tilewright.onnx_backend.md
      - docs/operators.md
      - docs/columns.md
      - docs/accuracy.md
      - docs/measurement.md
      - docs/platforms.md
  - The project:
      - docs/performance.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
