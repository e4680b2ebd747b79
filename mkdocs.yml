# `mkdocs serve` shows the manual and the API reference. Every page under docs/ is in the
# navigation, so there is no list of pages to keep.
site_name: lipmargin
site_dir: build/site

theme:
  name: readthedocs

hooks: [scripts/mkdocs_hooks.py]
watch: [lipmargin, README.md]

validation:
  links:
    anchors: warn
    not_found: info # Pages may link to source files. tests/test_docs.py checks every link's file.

markdown_extensions:
  - pymdownx.highlight:
      use_pygments: false # The theme colours code itself.
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As GitHub's.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            extensions: ["scripts/mkdocs_hooks.py:FenceExamples"]
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
