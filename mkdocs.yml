site_name: streamflow
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [docs/links.py]
exclude_docs: "*.py*"
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, {toc: {permalink: true, toc_depth: 3}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^bridged$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/classifier.md
      - guides/readers.md
      - guides/video-language.md
      - guides/robots.md
      - guides/generation.md
      - guides/datasets.md
      - guides/samples.md
      - guides/storage.md
      - guides/cameras.md
      - guides/service.md
      - guides/monitoring.md
      - guides/dali.md
      - guides/gpu.md
      - guides/scale.md
  - Looking things up:
      - reference.md
      - performance.md
      - exactness.md
      - architecture.md
      - glossary.md
