site_name: Thyroscope
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
watch: [CONTRIBUTING.md, src]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # Parse the source instead of importing it, so that the build does not load torch.
            allow_inspection: false
            docstring_style: google
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Getting started:
      - Installation: index.md
      - tutorial.md
  - Guides:
      - reading.md
      - panel.md
      - inputs.md
      - cells.md
      - adapting.md
      - cases.md
      - scores.md
      - analysis.md
      - qupath.md
      - python.md
      - scale.md
  - Reference:
      - commands.md
      - api.md
      - formats.md
      - annotations.md
      - method.md
      - performance.md
      - stored-files.md
      - limits.md
  - Development:
      - architecture.md
      - Contributing: contributing.md
