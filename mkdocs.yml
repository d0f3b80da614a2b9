site_name: jaxops
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              returns_named_value: false
              returns_multiple_items: false
nav:
  - Start: index.md
  - Installation: installation.md
  - Guides:
      - guides/existing-programs.md
      - guides/loops.md
      - guides/recommender.md
      - guides/graphs.md
      - guides/sequences.md
      - guides/cells.md
      - guides/devices.md
      - guides/porting.md
  - Reference:
      - reference/conventions.md
      - reference/programs.md
      - reference/lookups.md
      - reference/indexing.md
      - reference/graphs.md
      - reference/recurrent.md
      - reference/sparse.md
      - reference/flax.md
      - reference/arithmetic.md
      - reference/meshes.md
  - Performance:
      - Summary: performance.md
      - performance/programs.md
      - performance/loops.md
      - performance/sums.md
      - performance/recurrent.md
      - performance/indexing.md
      - performance/graphs.md
      - performance/broadcast.md
      - performance/training.md
      - performance/scaling.md
      - performance/cpu.md
      - performance/method.md
  - Design: design.md
