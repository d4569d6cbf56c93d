site_name: sgdjax
site_description: Study, teach and tune stochastic gradient methods in JAX.
use_directory_urls: false  # The pages also open from disk.
hooks: [scripts/site_hooks.py]
watch: [README.md, sgdjax]

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["scripts/site_hooks.py:Doctests"]
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            line_length: 88
            docstring_options: {warn_missing_types: false}  # Keywords are typed in a TypedDict.
            filters: ["!^_"]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Tasks:
      - tasks/recipe.md
      - tasks/batch-size.md
      - tasks/optimizer.md
      - tasks/gradient.md
      - tasks/paper.md
  - Running:
      - command.md
      - sweeps.md
      - tuning.md
      - verdict.md
      - checkpoints.md
      - results.md
      - devices.md
      - playground.md
  - Parts of a method:
      - data.md
      - problems.md
      - networks.md
      - samplers.md
      - estimators.md
      - optimizers.md
      - diagnostics.md
      - checks.md
      - extending.md
  - Theory:
      - theory.md
      - planning.md
      - experiments.md
  - Reference:  # The hooks add a page for each public module.
      - glossary.md
      - bibliography.md
  - The project:
      - benchmarks.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
