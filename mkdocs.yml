site_name: k2grad
strict: true
hooks: [tools/site_pages.py]
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Start: index.md
  - Using k2grad:
      - api.md
      - transducers.md
      - decoding.md
      - aligning.md
      - inputs.md
      - examples.md
      - lhotse.md
      - moving.md
      - toolkits.md
      - arc-maps.md
      - command-line.md
      - installing.md
      - changelog.md
      - patch.md
      - fallback.md
      - gpu.md
      - performance.md
  - Reference:
      - reference.md
      - fallback-reference.md
  - Inside k2grad:
      - architecture.md
      - kernels.md
      - testing.md
