site_name: stn-toolkit
use_directory_urls: false  # so that site/index.html works without a server
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Getting started:
      - install.md
      - tutorial.md
      - coming-from.md
  - How to:
      - training.md
      - research.md
      - porting.md
      - photographs.md
      - keypoints.md
      - text.md
      - traffic-signs.md
      - registration.md
      - sets.md
      - callbacks.md
      - deployment.md
      - own-task.md
      - other-tools.md
  - Explanation:
      - choosing.md
      - coordinates.md
      - results.md
      - registration-results.md
      - align-results.md
      - performance.md
      - cuda.md
      - architecture.md
  - Reference:
      - runs.md
      - own-data.md
      - augmentation.md
      - tasks.md
      - zoo.md
      - prototypes.md
      - align.md
      - layers.md
      - operators.md
      - api.md
      - changelog.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            docstring_options: {warnings: false}
