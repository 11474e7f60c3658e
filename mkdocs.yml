site_name: apl-gym
site_description: Active prompt learning as a Gymnasium environment
use_directory_urls: false # so that site/index.html opens from the disk

theme:
  name: material
  font: false # nothing is fetched from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/own-data.md
      - how-to/label-images.md
      - how-to/prompts.md
      - how-to/write-an-agent.md
      - how-to/scikit-activeml.md
      - how-to/write-a-learner.md
      - how-to/change-the-environment.md
      - how-to/rl-libraries.md
      - how-to/batched-environment.md
      - how-to/train-across-tasks.md
      - how-to/wrong-labels.md
      - how-to/hard-pools.md
      - how-to/run-experiments.md
      - how-to/write-a-report.md
      - how-to/inspect-a-run.md
      - how-to/clusters.md
  - Reference:
      - reference/environment.md
      - reference/agents.md
      - reference/learners.md
      - reference/plug-ins.md
      - reference/methods.md
      - reference/commands.md
      - Python API:
          - reference/api/environment.md
          - reference/api/settings.md
          - reference/api/learners.md
          - reference/api/rewards.md
          - reference/api/wrappers.md
          - reference/api/agents.md
          - reference/api/training.md
          - reference/api/labelling.md
          - reference/api/experiments.md
      - reference/file-formats.md
      - reference/platforms.md
      - reference/architecture.md
      - reference/glossary.md
  - Results: results.md

exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]

markdown_extensions:
  - admonition
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., agents, benchmarks]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
