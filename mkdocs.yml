site_name: stn-toolkit
use_directory_urls: false  # so that site/index.html works without a server
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Train:
      - photographs.md
      - training.md
      - own-data.md
      - augmentation.md
      - callbacks.md
      - deployment.md
  - Register:
      - registration.md
      - registration-results.md
  - Tasks:
      - tasks.md
      - traffic-signs.md
      - keypoints.md
      - text.md
      - segmentation.md
  - Models:
      - choosing.md
      - zoo.md
      - results.md
  - Layers and operators:
      - layers.md
      - operators.md
      - coordinates.md
      - other-tools.md
  - Speed:
      - performance.md
      - performance-rows.md
      - cuda.md
  - api.md
  - changelog.md
  - architecture.md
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
