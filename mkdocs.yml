# ./dev docs builds this. release/site_pages.py adds the README, and the files that pages link to.
site_name: rankwise
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [release/site_pages.py]
validation: {anchors: warn, unrecognized_links: warn, nav: {omitted_files: warn}}
not_in_nav: source/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, {toc: {permalink: true}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [bindings/python]
          options:
            docstring_style: null
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - install.md
      - tutorial.md
  - Guides: [pytorch.md, hosts.md, troubleshooting.md, elastic.md, migrating.md, jax.md, cpp.md]
  - Topics:
      [python.md, arrays.md, launcher.md, clusters.md, configuration.md, trust.md, gpus.md, rpc.md,
       store.md, benchmarks.md, internals.md]
  - Reference:
      [reference/python.md, reference/elastic.md, reference/torch.md, reference/jax.md,
       reference/rpc.md, reference/sessions.md, reference/stores.md, reference/testing.md,
       reference/commands.md, reference/headers.md]
